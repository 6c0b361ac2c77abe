//! What can go wrong in the engine and its devices.

/// A failure to build, compile or run a network.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    /// The graph, or its weights, contradict themselves.
    #[error("invalid network: {0}")]
    Graph(String),
    /// The inputs do not fit the graph.
    #[error("{0}")]
    Shape(String),
    /// The device cannot hold the work.
    #[error("out of memory on {device} ({} MB wanted): lower --batch or --size", bytes >> 20)]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// The size of the allocation that failed.
        bytes: usize,
    },
    /// The device is missing, lacks a feature, or failed.
    #[error("{0}")]
    Device(String),
}

/// The engine's result type.
pub type Result<T> = std::result::Result<T, Error>;
