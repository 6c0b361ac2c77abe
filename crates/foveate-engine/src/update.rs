//! The optimiser's step, which each device applies to its buffers.

/// A rule that turns the (clipped) gradient `g` into a change of the weight `w`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Optimiser {
    /// `m = momentum * m + g + decay * w`, then `w -= rate * m`.
    Sgd { momentum: f32 },
    /// `m` and `v` are the running means of `g` and `g²`, with these `betas`; `m̂` and `v̂` are those over
    /// [`Step::corrections`]. Then `w -= rate * (decay * w + m̂ / (sqrt(v̂) + epsilon))`.
    AdamW { betas: [f32; 2], epsilon: f32 },
}

/// The settings of one update.
///
/// If the gradient's norm is not finite, the update changes nothing.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Step {
    /// The rule.
    pub optimiser: Optimiser,
    /// The number of this update, from 1, since the optimiser's moments were zero.
    pub number: u64,
    /// The learning rate, which each [`Segment::rate`] multiplies.
    pub rate: f32,
    /// Weight decay, on kernels only.
    pub decay: f32,
    /// A gradient of a greater norm is scaled down to this one. May be infinite.
    pub clip: f32,
    /// Afterwards, `average = keep * average + (1 - keep) * w` with this `keep`.
    pub ema_decay: f32,
}

impl Step {
    /// Adam's `1 - beta^number`, for each of its moments.
    pub fn corrections(&self) -> [f32; 2] {
        match self.optimiser {
            Optimiser::Sgd { .. } => [1.0; 2],
            Optimiser::AdamW { betas, .. } => {
                betas.map(|beta| (1.0 - f64::from(beta).powf(self.number.max(1) as f64)) as f32)
            }
        }
    }
}

/// One parameter's part of the buffers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Segment {
    /// Its first `f32`.
    pub offset: usize,
    /// Its length.
    pub count: usize,
    /// Its learning rate multiplier. At zero it has no gradient, and only its average changes.
    pub rate: f32,
    /// Whether weight decay applies.
    pub decays: bool,
}
