//! The HTTP API of Foveate, and its page.
//!
//! A request passes the guard, has its body read into a shared memory budget, and then joins the queue. One worker takes
//! all that waits as a batch, decodes it in parallel and runs it.
//!
//! ```no_run
//! use foveate::{Compute, Detector, Model};
//! use foveate_server::{Server, Settings};
//!
//! let compute = Compute::default();
//! let detector = Detector::new(Model::embedded()?, &compute)?;
//! Server::bind(Settings::default())?.run(detector, compute, |address| println!("http://{address}"))?;
//! # Ok::<(), foveate_server::Error>(())
//! ```

mod answers;
mod api_error;
mod batcher;
mod budget;
mod connections;
mod error;
mod guard;
mod metrics;
mod queue;
mod routes;
mod settings;
mod upload;
mod visualizations;
mod worker;

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;

pub use error::Error;
use foveate::{Compute, Detector};
pub use settings::{Limits, Settings, Token};

use crate::answers::ModelInfo;
use crate::budget::MemoryBudget;
use crate::connections::Signals;
use crate::metrics::Metrics;
use crate::queue::Queue;
use crate::routes::Shared;
use crate::worker::Worker;

/// A server that has its address, and awaits a model.
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    settings: Settings,
}

impl Server {
    /// Takes the address. Without a token, only a loopback address is allowed.
    pub fn bind(settings: Settings) -> Result<Self, Error> {
        let (host, port) = (settings.host.trim_matches(['[', ']']), settings.port);
        let failed = |cause| Error::Listen { address: format!("{host}, port {port}"), cause };
        let addresses: Vec<_> = (host, port).to_socket_addrs().map_err(failed)?.collect();
        if settings.token.is_none() && !addresses.iter().all(|address| guard::is_loopback(address.ip())) {
            return Err(Error::TokenNeeded(host.into()));
        }
        let listener = TcpListener::bind(&addresses[..]).map_err(failed)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, settings })
    }

    /// Calls `ready` with the address, serves until SIGINT or SIGTERM, and then finishes the requests in flight.
    ///
    /// The detector's thresholds apply where a request names none. `compute` is where attention maps are made.
    pub fn run(
        self,
        detector: Detector,
        compute: Compute,
        ready: impl FnOnce(SocketAddr),
    ) -> Result<(), Error> {
        let Settings { token, limits, .. } = self.settings;
        let (model, thresholds) = (ModelInfo::of(&detector)?, detector.thresholds);
        let (metrics, (queue, jobs)) = (Arc::new(Metrics::new()), Queue::new(&limits));
        let worker = Worker::new(detector, compute)?.spawn(jobs, limits, Arc::clone(&metrics))?;
        // Sockets need little time, and the network needs every core.
        let threads = (rayon::current_num_threads() / 8).clamp(1, 4);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
        let budget = MemoryBudget::new(&limits);
        let shared = Arc::new(Shared { model, thresholds, token, limits, queue, budget, metrics });
        runtime.block_on(async move {
            let (listener, signals) = (tokio::net::TcpListener::from_std(self.listener)?, Signals::catch()?);
            ready(listener.local_addr()?);
            tokio::spawn(connections::serve(listener, shared, signals)).await.map_err(io::Error::other)?
        })?;
        // With the last task goes the queue, which ends the worker.
        drop(runtime);
        worker.join().map_err(|_| io::Error::other("the worker failed").into())
    }
}
