//! `foveate shapes`

use std::path::PathBuf;

use foveate_data::synthetic::Shapes;

use crate::options::count_parser;
use crate::output::{display_path, print_stdout};

#[derive(clap::Args)]
pub struct Args {
    /// A new or empty directory
    #[arg(value_name = "DIR")]
    out: PathBuf,
    /// Training images; val and test each get a quarter as many more
    #[arg(long, value_name = "N", default_value_t = Shapes::default().images, value_parser = count_parser(1_000_000))]
    pictures: usize,
    /// The side of each image
    #[arg(long, value_name = "PX", default_value_t = Shapes::default().size, value_parser = clap::value_parser!(u32).range(32..=4096))]
    size: u32,
    /// The same seed gives the same files
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        Shapes { images: self.pictures, size: self.size, seed: self.seed }.write(&self.out)?;
        Ok(print_stdout(format_args!(
            "Wrote circles, squares and triangles. Next: foveate train {}",
            display_path(&self.out)
        ))?)
    }
}
