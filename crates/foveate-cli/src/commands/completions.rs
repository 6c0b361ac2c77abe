//! `foveate completions`

use std::io::{self, Write};

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read it
    shell: clap_complete::Shell,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        // The generator panics if it cannot write, as to a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut crate::parser(), "foveate", &mut script);
        Ok(io::stdout().write_all(&script)?)
    }
}
