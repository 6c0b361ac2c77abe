//! The errors that stop a server.

use std::io;

use foveate::data::terminal_safe;

/// Why a server cannot start or go on. The message never holds the token.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host is not a loopback address, and there is no token.
    #[error("other machines can reach {}, so it needs a token", terminal_safe(.0))]
    TokenNeeded(String),
    /// The token cannot go in a header.
    #[error("a token is one or more visible ASCII characters, with no space")]
    BadToken,
    /// The address is unknown, taken or forbidden.
    #[error("cannot listen on {}: {cause}", terminal_safe(.address))]
    Listen {
        /// The host and port.
        address: String,
        /// What the system said.
        cause: io::Error,
    },
    /// A second signal came before the requests in flight were answered.
    #[error("stopped with requests unanswered")]
    Interrupted,
    /// The model cannot run.
    #[error(transparent)]
    Model(#[from] foveate::Error),
    /// The system gives no thread, socket or signal.
    #[error("cannot serve: {0}")]
    System(#[from] io::Error),
}
