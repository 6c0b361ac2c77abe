//! The properties of a GPU.

/// The GPU of this process: the first that `CUDA_VISIBLE_DEVICES` shows, unless
/// [`select_gpu`](crate::select_gpu) says otherwise.
#[derive(Debug, Clone, PartialEq)]
pub struct Card {
    /// The product's name.
    pub name: String,
    /// Its compute capability, as 90 for 9.0.
    pub capability: u32,
    /// Its memory in bytes.
    pub memory: usize,
    /// Its multiprocessors.
    pub multiprocessors: usize,
}

impl Card {
    /// Whether its compute capability is below 7.5. CUDA 13 and cuDNN 9.11 dropped those GPUs.
    pub(crate) fn is_before_turing(&self) -> bool {
        self.capability < 75
    }
}
