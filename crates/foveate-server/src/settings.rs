//! Where a server listens, who may call it, and how much it takes.

use std::fmt;
use std::time::Duration;

use subtle::ConstantTimeEq;

use crate::error::Error;

/// How a [`Server`](crate::Server) is set up.
#[derive(Debug, Clone)]
pub struct Settings {
    /// An address or name of this machine. Any but a loopback one needs a token.
    pub host: String,
    /// The port; 0 takes any free one.
    pub port: u16,
    /// What callers must send as `Authorization: Bearer TOKEN`.
    pub token: Option<Token>,
    /// How much it takes.
    pub limits: Limits,
}

impl Default for Settings {
    fn default() -> Self {
        Self { host: "127.0.0.1".into(), port: 8000, token: None, limits: Limits::default() }
    }
}

/// The bounds on a server's memory and time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// Images that are waiting or running.
    pub queue: usize,
    /// Bytes in a request's body.
    pub upload_bytes: usize,
    /// Pixels in an image, and in all the images of a batch.
    pub pixels: u64,
    /// Open connections.
    pub connections: usize,
    /// The time for each of a request's headers, its body, and its answer.
    pub timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            queue: 128,
            upload_bytes: 64_000_000,
            pixels: 80_000_000,
            connections: 512,
            timeout: Duration::from_secs(30),
        }
    }
}

/// A shared secret, which cannot be printed.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    /// Takes visible ASCII characters. Space around them, such as a file's last newline, is dropped.
    pub fn new(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let is_valid = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
        if is_valid { Ok(Self(text.into())) } else { Err(Error::BadToken) }
    }

    /// The time that this takes does not show how much of a candidate is right.
    pub(crate) fn matches(&self, candidate: &str) -> bool {
        self.0.as_bytes().ct_eq(candidate.as_bytes()).into()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Token(hidden)")
    }
}
