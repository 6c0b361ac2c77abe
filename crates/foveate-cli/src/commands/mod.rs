//! A file for each command.

mod ablate;
mod bench;
mod check;
mod class_args;
mod completions;
mod convert;
mod detect;
mod doctor;
mod eval;
mod explain;
mod export;
mod glimpses;
mod import;
mod info;
mod propose;
mod quantize;
mod serve;
mod shapes;
mod train;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Find objects in images
    Detect(detect::Args),
    /// Train a detector on labelled images
    Train(train::Args),
    /// Score a model, or any tool's result files, on labelled images
    Eval(eval::Args),
    /// Serve a model over HTTP, with a page to try it on
    Serve(serve::Args),
    /// Count a dataset's images and boxes, and list its problems
    Check(check::Args),
    /// Copy a dataset into another label format
    Convert(convert::Args),
    /// Show a model's size, cost, classes and origin
    Info(info::Args),
    /// List boxes that may hold an object, by selective search
    Propose(propose::Args),
    /// Show a model's attention maps, or its glimpses
    Explain(explain::Args),
    /// Make a model from Darknet's files
    Import(import::Args),
    /// Write a model as ONNX
    Export(export::Args),
    /// Calibrate a model for int8, and measure what each precision costs
    Quantize(quantize::Args),
    /// Train variants over several seeds, and tabulate their differences
    Ablate(ablate::Args),
    /// Time the network, or a whole training step
    Bench(bench::Args),
    /// Show what this machine offers, and test every operation on it
    Doctor(doctor::Args),
    /// Generate a small dataset of shapes, for a first training
    Shapes(shapes::Args),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Detect(args) => args.run(),
            Self::Train(args) => args.run(),
            Self::Eval(args) => args.run(),
            Self::Serve(args) => args.run(),
            Self::Check(args) => args.run(),
            Self::Convert(args) => args.run(),
            Self::Info(args) => args.run(),
            Self::Propose(args) => args.run(),
            Self::Explain(args) => args.run(),
            Self::Import(args) => args.run(),
            Self::Export(args) => args.run(),
            Self::Quantize(args) => args.run(),
            Self::Ablate(args) => args.run(),
            Self::Bench(args) => args.run(),
            Self::Doctor(args) => args.run(),
            Self::Shapes(args) => args.run(),
            Self::Completions(args) => args.run(),
        }
    }
}
