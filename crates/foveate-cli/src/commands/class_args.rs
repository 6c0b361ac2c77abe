//! The flags that change a dataset's classes.

use foveate_data::ClassRules;

use crate::options::parse_key_value;

#[derive(clap::Args)]
#[command(next_help_heading = "Classes")]
pub struct ClassArgs {
    /// Rename a class, or merge it into another; may be repeated
    #[arg(long, value_name = "OLD=NEW", value_parser = parse_key_value)]
    rename: Vec<(String, String)>,
    /// Keep only these classes, by their new names
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    keep: Vec<String>,
}

impl ClassArgs {
    pub fn rules(&self) -> ClassRules {
        ClassRules { rename: self.rename.iter().cloned().collect(), keep: self.keep.clone() }
    }
}
