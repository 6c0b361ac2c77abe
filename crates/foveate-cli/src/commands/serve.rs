//! `foveate serve`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use foveate::Thresholds;
use foveate_server::{Error, Limits, Server, Settings, Token};

use crate::options::{StoredModel, count_parser, parse_fraction, usage_error};
use crate::output::{note, print_stdout};

/// The variable of the environment that may hold the token.
const TOKEN: &str = "FOVEATE_TOKEN";
const MILLION: usize = 1_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; any but a loopback one needs a token
    #[arg(long, value_name = "ADDRESS", default_value_t = Settings::default().host)]
    host: String,
    /// The port; 0 takes any free one
    #[arg(long, value_name = "N", default_value_t = Settings::default().port)]
    port: u16,
    /// What callers must send. Other users can see a flag: prefer --token-file or FOVEATE_TOKEN
    #[arg(long, allow_hyphen_values = true)]
    token: Option<String>,
    /// A file that holds the token
    #[arg(long, value_name = "FILE", conflicts_with = "token")]
    token_file: Option<PathBuf>,
    /// Confidence threshold, for a request that names none [default: the model's own for each class, or 0.3]
    #[arg(long, value_name = "X", value_parser = parse_fraction)]
    conf: Option<f32>,
    /// NMS IoU threshold, for a request that names none [default: the model's]
    #[arg(long, value_name = "X", value_parser = parse_fraction)]
    iou: Option<f32>,
    #[command(flatten)]
    model: StoredModel,
    #[command(flatten)]
    limits: LimitArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct LimitArgs {
    /// Images waiting or running; more get 503
    #[arg(long, value_name = "N", default_value_t = Limits::default().queue, value_parser = count_parser(MILLION))]
    queue: usize,
    /// Megabytes in an upload
    #[arg(long, value_name = "N", default_value_t = Limits::default().upload_bytes / MILLION, value_parser = count_parser(4000))]
    max_megabytes: usize,
    /// Megapixels in an image, and in all that are decoded at once
    #[arg(long, value_name = "N", default_value_t = Limits::default().pixels as usize / MILLION, value_parser = count_parser(1000))]
    max_megapixels: usize,
    /// Open connections; more get 503
    #[arg(long, value_name = "N", default_value_t = Limits::default().connections, value_parser = count_parser(MILLION))]
    max_connections: usize,
    /// Seconds for each of a request's headers, its upload and its answer
    #[arg(long, value_name = "SECONDS", default_value_t = Limits::default().timeout.as_secs() as usize, value_parser = count_parser(86_400))]
    timeout: usize,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let limits = Limits {
            queue: self.limits.queue,
            upload_bytes: self.limits.max_megabytes * MILLION,
            pixels: (self.limits.max_megapixels * MILLION) as u64,
            connections: self.limits.max_connections,
            timeout: Duration::from_secs(self.limits.timeout as u64),
        };
        let settings = Settings { token: self.token()?, host: self.host, port: self.port, limits };
        let server = Server::bind(settings).map_err(|cause| match cause {
            Error::TokenNeeded(_) => usage_error(format_args!("{cause}: set {TOKEN}, or give --token-file")),
            cause => cause.into(),
        })?;
        let (mut detector, compute) = (self.model.detector()?, self.model.compute());
        detector.thresholds = Thresholds { confidence: self.conf, iou_threshold: self.iou };
        Ok(server.run(detector, compute, |address| {
            // The server is of use even if nothing reads this.
            let _ = print_stdout(format_args!("Listening on http://{address}"));
            note("Open it in a browser, or POST an image to /detect. Ctrl-C stops.");
        })?)
    }

    fn token(&self) -> Result<Option<Token>> {
        let text = match (&self.token, &self.token_file) {
            (Some(text), _) => Some(text.clone()),
            (_, Some(path)) => Some(foveate_data::text::read(path, 1 << 16)?),
            _ => std::env::var_os(TOKEN).map(|text| text.to_string_lossy().into_owned()),
        };
        text.map(|text| Token::new(&text).map_err(usage_error)).transpose()
    }
}
