//! What each command does from end to end. The command line and Python are thin layers over these.

pub mod ablate;
pub(crate) mod bench;
pub mod doctor;
pub(crate) mod evaluate;
pub(crate) mod export;
pub(crate) mod held_out;
pub(crate) mod quantize;
