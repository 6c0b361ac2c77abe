//! Running and training a network on a device, with programs compiled as input shapes arrive.

use std::sync::Arc;

use crate::compile::{Layout, Request, compile};
use crate::device::{Device, DeviceInfo, Input, Output, ParameterBuffer, PlanId};
use crate::error::{Error, Result};
use crate::graph::{Graph, Network, Param, Role};
use crate::loss_scale::LossScaler;
use crate::shape::{DType, Precision, Shape};
use crate::update::{Segment, Step};

/// How many programs a device keeps; the least recently used one goes first.
const MAX_PLANS: usize = 32;

struct Session {
    device: Box<dyn Device>,
    graph: Arc<Graph>,
    layout: Layout,
    precision: Precision,
    /// For training, whether each parameter is trained.
    trained: Option<Vec<bool>>,
    /// Most recently used last.
    plans: Vec<(Vec<(Shape, DType)>, PlanId)>,
    compiled: u64,
}

impl Session {
    fn new(network: &Network, device: Box<dyn Device>, precision: Precision) -> Result<Self> {
        network.validate()?;
        let info = device.info();
        if !info.precisions.contains(&precision) {
            let offered: Vec<_> = info.precisions.iter().map(Precision::to_string).collect();
            let (kind, name, offered) = (info.kind, info.name, offered.join(", "));
            return Err(Error::Device(format!("{kind} ({name}) has no {precision}; it offers {offered}")));
        }
        let (graph, layout) = (Arc::new(network.graph.clone()), Layout::of(&network.graph));
        let mut session =
            Self { device, graph, layout, precision, trained: None, plans: vec![], compiled: 0 };
        session.write(ParameterBuffer::Weights, &network.weights)?;
        Ok(session)
    }

    fn write(&mut self, buffer: ParameterBuffer, values: &[Vec<f32>]) -> Result<()> {
        self.graph.check_weights(values)?;
        self.device.write(buffer, self.layout.join(values))
    }

    fn forward(&mut self, inputs: &[Input]) -> Result<PlanId> {
        let key: Vec<_> = inputs.iter().map(|input| (input.shape, input.dtype())).collect();
        let plan = match self.plans.iter().position(|(known, _)| *known == key) {
            Some(index) => self.plans.remove(index).1,
            None => self.load(&key)?,
        };
        self.plans.push((key, plan));
        if let Some(input) = inputs.iter().find(|input| input.count() != input.shape.count()) {
            return Err(Error::Shape(format!("{} values for an input of {}", input.count(), input.shape)));
        }
        self.device.forward(plan, inputs)?;
        Ok(plan)
    }

    fn load(&mut self, inputs: &[(Shape, DType)]) -> Result<PlanId> {
        let request = Request { inputs, precision: self.precision, trained: self.trained.as_deref() };
        let program = compile(&self.graph, &request, self.device.as_ref())?;
        if self.plans.len() == MAX_PLANS {
            self.device.unload(self.plans.remove(0).1);
        }
        self.compiled += 1;
        self.device.load(PlanId(self.compiled), Arc::new(program))?;
        Ok(PlanId(self.compiled))
    }
}

/// A network prepared for inference.
pub struct Inference(Session);

impl Inference {
    /// Folds the batch norms, and moves the weights to the device.
    pub fn new(network: &Network, device: Box<dyn Device>, precision: Precision) -> Result<Self> {
        Session::new(&network.fold_batch_norms()?, device, precision).map(Self)
    }

    /// Takes the weights of a network with the same graph, and keeps the compiled programs.
    pub fn set_weights(&mut self, network: &Network) -> Result<()> {
        self.0.write(ParameterBuffer::Weights, &network.fold_batch_norms()?.weights)
    }

    /// The same network, with the weights that it has now, on a [worker](Device::worker) of its device.
    pub fn worker(&self) -> Option<Self> {
        let Session { device, graph, layout, precision, .. } = &self.0;
        let (device, graph, layout, precision) =
            (device.worker()?, graph.clone(), layout.clone(), *precision);
        Some(Self(Session { device, graph, layout, precision, trained: None, plans: vec![], compiled: 0 }))
    }

    /// The device.
    pub fn device(&self) -> DeviceInfo {
        self.0.device.info()
    }

    /// The format of activations.
    pub fn precision(&self) -> Precision {
        self.0.precision
    }

    /// Computes the outputs.
    pub fn run(&mut self, inputs: &[Input]) -> Result<Vec<Output<'_>>> {
        let plan = self.0.forward(inputs)?;
        self.0.device.outputs(plan)
    }
}

/// A network being trained. A step is [`forward`](Self::forward), a loss that fills in the outputs'
/// gradients, [`backward`](Self::backward) and [`update`](Self::update).
pub struct Training {
    session: Session,
    segments: Vec<Segment>,
    /// The program whose forward half awaits its backward half.
    pending: Option<PlanId>,
    /// Only in `f16`.
    loss_scaler: Option<LossScaler>,
}

impl Training {
    /// Starts with every layer trained, zero moments, and an average equal to the weights.
    pub fn new(network: &Network, device: Box<dyn Device>, precision: Precision) -> Result<Self> {
        let session = Session::new(network, device, precision)?;
        let loss_scaler = (precision == Precision::F16).then(LossScaler::new);
        let mut training = Self { session, segments: Vec::new(), pending: None, loss_scaler };
        training.write(ParameterBuffer::Average, &network.weights)?;
        training.zero(ParameterBuffer::Gradients)?;
        training.reset_optimiser()?;
        training.set_rates(|_| 1.0);
        Ok(training)
    }

    /// Sets each parameter's learning rate multiplier, by name. Zero freezes it: it gets no gradient, and a
    /// frozen batch norm uses and keeps its stored statistics.
    pub fn set_rates(&mut self, rate: impl Fn(&str) -> f32) {
        let session = &mut self.session;
        let segment = |(param, &offset): (&Param, &usize)| Segment {
            offset,
            count: param.count(),
            rate: if param.role.is_learned() { rate(&param.name) } else { 0.0 },
            decays: param.role == Role::Kernel,
        };
        self.segments = session.graph.params.iter().zip(&session.layout.offsets).map(segment).collect();
        let trained = Some(self.segments.iter().map(|segment| segment.rate != 0.0).collect());
        if session.trained != trained {
            session.trained = trained;
            session.plans.drain(..).for_each(|(_, plan)| session.device.unload(plan));
            self.pending = None;
        }
    }

    /// Zeroes the optimiser's moments.
    pub fn reset_optimiser(&mut self) -> Result<()> {
        self.zero(ParameterBuffer::FirstMoment)?;
        self.zero(ParameterBuffer::SecondMoment)
    }

    fn zero(&mut self, buffer: ParameterBuffer) -> Result<()> {
        self.session.device.write(buffer, vec![0.0; self.session.layout.total])
    }

    /// The device.
    pub fn device(&self) -> DeviceInfo {
        self.session.device.info()
    }

    /// The format of activations.
    pub fn precision(&self) -> Precision {
        self.session.precision
    }

    /// The graph being trained.
    pub fn graph(&self) -> &Graph {
        &self.session.graph
    }

    /// The bytes that the activations of a step on such inputs would take. Nothing is allocated.
    pub fn activation_bytes(&self, inputs: &[(Shape, DType)]) -> Result<usize> {
        let Session { graph, precision, trained, device, .. } = &self.session;
        let request = Request { inputs, precision: *precision, trained: trained.as_deref() };
        Ok(compile(graph, &request, device.as_ref())?.arena_bytes)
    }

    /// Computes the outputs, and updates the batch norms' running statistics.
    pub fn forward(&mut self, inputs: &[Input]) -> Result<Vec<Output<'_>>> {
        self.pending = None;
        let plan = self.session.forward(inputs)?;
        self.pending = Some(plan);
        if let Some(scaler) = &mut self.loss_scaler {
            scaler.save_inputs(inputs);
        }
        self.session.device.outputs(plan)
    }

    /// Computes the gradient of each trained parameter from those written into the outputs.
    pub fn backward(&mut self) -> Result<()> {
        let plan = self.pending.take().ok_or_else(|| Error::Device("backward before forward".into()))?;
        if let Some(scaler) = &mut self.loss_scaler {
            let mut outputs = self.session.device.outputs(plan)?;
            scaler.begin_backward(&outputs);
            scaler.write_scaled_gradients(&mut outputs);
        }
        self.session.device.backward(plan)
    }

    /// Moves the weights and their average. On a GPU it returns at once, except in `f16`: there it waits for the
    /// gradient norm, and repeats the step at half the loss scale until that norm is finite.
    pub fn update(&mut self, step: &Step) -> Result<()> {
        loop {
            self.session.device.update(step, &self.segments, self.loss_scale().recip())?;
            let Some(scaler) = &mut self.loss_scaler else { return Ok(()) };
            // Ranks compute the norm of their summed gradients, so all of them repeat the same steps.
            if self.session.device.gradient_norm()?.is_finite() {
                return Ok(());
            }
            scaler.reduce_scale()?;
            // The backward pass overwrote the activations. The second forward pass must not move the running
            // statistics again, so the weights buffer is restored after it.
            let weights = self.session.device.read(ParameterBuffer::Weights)?;
            let plan = self.session.forward(&scaler.saved_inputs())?;
            scaler.write_scaled_gradients(&mut self.session.device.outputs(plan)?);
            self.session.device.backward(plan)?;
            self.session.device.write(ParameterBuffer::Weights, weights)?;
        }
    }

    /// Waits for the last update, and gives its gradient's norm before clipping.
    pub fn gradient_norm(&mut self) -> Result<f32> {
        self.session.device.gradient_norm()
    }

    /// A buffer, as one array per parameter.
    pub fn read(&mut self, buffer: ParameterBuffer) -> Result<Vec<Vec<f32>>> {
        let mut values = self.session.device.read(buffer)?;
        if buffer == ParameterBuffer::Gradients {
            let scale = self.loss_scale().recip();
            values.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(self.session.layout.split(&self.session.graph, &values))
    }

    /// Replaces a buffer, as when resuming.
    pub fn write(&mut self, buffer: ParameterBuffer, values: &[Vec<f32>]) -> Result<()> {
        self.session.write(buffer, values)
    }

    fn loss_scale(&self) -> f32 {
        self.loss_scaler.as_ref().map_or(1.0, LossScaler::scale)
    }
}
