//! Tests of the public API.

mod darknet;
mod explain;
mod export;
mod imports;
mod model_file;
mod models;
mod networks;
