//! Sockets: how many are open, how long each may stall, and how they end.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{sleep, timeout};

use crate::error::Error;
use crate::routes::{OverLimit, Shared, router};

/// Connections beyond the limit that are open only to be refused. Any more wait in the system's backlog.
const MAX_REJECTED_CONNECTIONS: usize = 64;
/// How long a connection that is being refused or closed may be silent.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// The most that a connection buffers, which also bounds a request's headers.
const BUFFER_BYTES: usize = 64 << 10;

/// Serves until a signal, and then until the open connections have finished their requests.
pub async fn serve(listener: TcpListener, shared: Arc<Shared>, mut signals: Signals) -> Result<(), Error> {
    let (router, stop) = (router(&shared), watch::Sender::new(false));
    let sockets = Arc::new(Semaphore::new(shared.limits.connections + MAX_REJECTED_CONNECTIONS));
    let permits = Arc::new(Semaphore::new(shared.limits.connections));
    let accept = async {
        while let Ok(socket) = Arc::clone(&sockets).acquire_owned().await {
            let Ok((mut stream, _)) = listener.accept().await else {
                // The process may be out of file descriptors until a connection ends.
                sleep(CLOSE_TIMEOUT / 20).await;
                continue;
            };
            let (permit, shared) = (Arc::clone(&permits).try_acquire_owned().ok(), Arc::clone(&shared));
            let (router, stopping) = (router.clone(), stop.subscribe());
            tokio::spawn(async move {
                shared.metrics.connections.inc();
                let idle_timeout = if permit.is_some() { shared.limits.timeout } else { CLOSE_TIMEOUT };
                serve_connection(&mut stream, router, permit.is_none(), idle_timeout, stopping.clone()).await;
                drop(permit);
                let _ = timeout(shared.limits.timeout, linger(&stream)).await;
                shared.metrics.connections.dec();
                drop((socket, stopping));
            });
        }
    };
    tokio::select! {
        () = accept => {}
        () = signals.next() => {}
    }
    drop(listener);
    stop.send_replace(true);
    tokio::select! {
        () = stop.closed() => Ok(()),
        () = signals.next() => Err(Error::Interrupted),
    }
}

/// Answers a connection's requests.
async fn serve_connection(
    stream: &mut TcpStream,
    router: Router,
    is_over_limit: bool,
    idle_timeout: Duration,
    mut stopping: watch::Receiver<bool>,
) {
    let _ = stream.set_nodelay(true);
    let (routes, asked) = (TowerToHyperService::new(router), Notify::new());
    let service = service_fn(|mut request: Request<Incoming>| {
        asked.notify_one();
        if is_over_limit {
            request.extensions_mut().insert(OverLimit);
        }
        routes.call(request)
    });
    let mut settings = http1::Builder::new();
    settings.timer(TokioTimer::new()).header_read_timeout(idle_timeout).max_buf_size(BUFFER_BYTES);
    let mut connection = pin!(settings.serve_connection(TokioIo::new(stream), service));
    loop {
        tokio::select! {
            // A request that has arrived is read before the news of a shutdown.
            biased;
            _ = connection.as_mut() => return,
            () = asked.notified() => {}
            Ok(()) = stopping.changed() => connection.as_mut().graceful_shutdown(),
            // The upload and the answer have had their time, so the caller is not reading.
            () = sleep(3 * idle_timeout) => return,
        }
    }
}

/// Discards what the caller is still sending. To close on unread bytes would reset the connection, and the
/// caller would never see why it was refused.
async fn linger(stream: &TcpStream) {
    let mut discarded = vec![0; BUFFER_BYTES];
    while let Ok(Ok(())) = timeout(CLOSE_TIMEOUT, stream.readable()).await {
        match stream.try_read(&mut discarded) {
            Ok(1..) => tokio::task::yield_now().await,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            _ => return,
        }
    }
}

/// The system's two ways to ask a program to stop.
#[cfg(unix)]
pub struct Signals(tokio::signal::unix::Signal, tokio::signal::unix::Signal);

/// The system's two ways to ask a program to stop.
#[cfg(windows)]
pub struct Signals(tokio::signal::windows::CtrlC, tokio::signal::windows::CtrlBreak);

impl Signals {
    #[cfg(unix)]
    pub fn catch() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    #[cfg(windows)]
    pub fn catch() -> io::Result<Self> {
        Ok(Self(tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?))
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
