//! Time per instruction. With `FOVEATE_PROFILE` set, a device prints it when it is dropped.

use std::collections::HashMap;
use std::time::Instant;

use foveate_engine::Shape;
use foveate_engine::program::{Instruction, Kernel, Program};

/// The seconds of each run of each kind of instruction, and its operations.
pub(super) struct Profile(Option<HashMap<String, (Vec<f64>, f64)>>);

impl Default for Profile {
    fn default() -> Self {
        Self(std::env::var_os("FOVEATE_PROFILE").map(|_| HashMap::new()))
    }
}

impl Profile {
    pub fn start(&self) -> Option<Instant> {
        self.0.as_ref().map(|_| Instant::now())
    }

    pub fn record(&mut self, started: Option<Instant>, program: &Program, code: &[Instruction]) {
        let Some((started, rows)) = started.zip(self.0.as_mut()) else { return };
        let seconds = started.elapsed().as_secs_f64();
        let (names, operations): (Vec<_>, Vec<_>) = code.iter().map(|one| describe(program, one)).unzip();
        let row = rows.entry(format!("{} {}", given(program, &code[0]), names.join(" "))).or_default();
        row.0.push(seconds);
        row.1 = operations.iter().sum();
    }
}

fn given(program: &Program, instruction: &Instruction) -> Shape {
    instruction.inputs.first().map_or(instruction.shape, |prologue| program[prologue.tensor].shape)
}

/// An instruction's kind and result, and the operations of its products.
fn describe(program: &Program, instruction: &Instruction) -> (String, f64) {
    let (filter, name, rows) = match instruction.kernel {
        Kernel::Conv(filter) => (filter, "", instruction.shape.rows()),
        Kernel::ConvGrad { filter, weight_gradient } => {
            let passes = usize::from(weight_gradient.is_some()) + usize::from(instruction.epilogue.is_some());
            (filter, "Grad", passes * given(program, instruction).rows())
        }
        other => {
            let name: String = format!("{other:?}").chars().take_while(char::is_ascii_alphabetic).collect();
            return (format!("{name} {}", instruction.shape), 0.0);
        }
    };
    let kind = if filter.depthwise { "Depthwise" } else { "Dense" };
    let operations = 2 * rows * program[filter.weight].shape.count();
    (format!("{kind}{}{name} {}", filter.window.size, instruction.shape), operations as f64)
}

impl Drop for Profile {
    fn drop(&mut self) {
        let Some(rows) = self.0.take() else { return };
        let passes = rows.values().map(|(times, _)| times.len()).min().unwrap_or(1) as f64;
        // The lower quartile passes over first runs and interruptions.
        let mut rows: Vec<_> = (rows.into_iter())
            .map(|(name, (mut times, operations))| {
                times.sort_by(f64::total_cmp);
                let (seconds, count) = (times[times.len() / 4], times.len() as f64 / passes);
                (seconds * count * 1e3, count, operations / seconds / 1e9, name)
            })
            .collect();
        rows.sort_by(|a, b| b.0.total_cmp(&a.0));
        eprintln!("{:8.3} ms a pass, in all", rows.iter().map(|row| row.0).sum::<f64>());
        for (milliseconds, count, rate, name) in rows {
            eprintln!("{milliseconds:8.3} ms {count:3.0} runs {rate:5.0} GFLOP/s  {name}");
        }
    }
}
