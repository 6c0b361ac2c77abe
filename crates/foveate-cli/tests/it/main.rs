//! The library and the binary from end to end, on generated shapes and a tiny network.

mod ablate;
mod calls;
mod client;
mod data;
mod detect;
mod docs;
mod drafts;
mod early_stop;
mod follow;
mod held_out;
mod interchange;
mod keep;
mod quantize;
mod ranks;
mod refine;
mod regions;
mod report;
mod resume;
mod sampling;
mod serve;
mod stored;
mod support;
mod tiles;
mod train;
mod video;
