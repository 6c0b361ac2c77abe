//! The nodes of a CUDA graph.

use foveate_engine::DType;

use super::call::Call;
use super::conv::{Layer, Product};
use super::spans::{Space, Span};

/// A product for cuDNN.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Problem {
    pub product: Product,
    pub layer: Layer,
    pub dtype: DType,
}

impl Problem {
    pub fn workspace(&self) -> Span {
        let background = self.product == Product::WeightGradient;
        Span { space: Space::Workspace { background }, start: 0, bytes: 1 }
    }
}

#[derive(Debug, Clone)]
pub enum Work {
    Kernel(Call),
    /// On the input, the weights and the output, or the gradients in their places.
    Cudnn(Problem, [Span; 3]),
    Zero(Span),
    Copy {
        from: Span,
        to: Span,
    },
}

/// A node of a CUDA graph.
#[derive(Debug, Clone)]
pub struct Launch {
    pub work: Work,
    /// For people.
    pub label: String,
    /// Whether nothing in its half waits for its result.
    pub background: bool,
    pub reads: Vec<Span>,
    pub writes: Vec<Span>,
    /// The earlier launches of its half that it waits for.
    pub after: Vec<usize>,
}

impl Launch {
    pub(super) fn new(work: Work, label: String, background: bool) -> Self {
        let (reads, writes) = match &work {
            Work::Kernel(call) => (call.reads.clone(), call.writes.clone()),
            Work::Cudnn(problem, spans) => {
                let mut reads = spans.to_vec();
                let result = reads.remove(match problem.product {
                    Product::InputGradient => 0,
                    Product::WeightGradient => 1,
                    Product::Forward => 2,
                });
                (reads, vec![result, problem.workspace()])
            }
            &Work::Zero(span) => (Vec::new(), vec![span]),
            &Work::Copy { from, to } => (vec![from], vec![to]),
        };
        Self { work, label, background, reads, writes, after: Vec::new() }
    }
}
