//! What Prometheus reads. No label comes from a request, so the number of series is bounded.

use std::time::Duration;

use axum::http::StatusCode;
use prometheus_client::encoding::{EncodeLabelSet, text};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Any other path counts as `other`.
const ROUTES: [&str; 7] = ["/", "/detect", "/explain", "/health", "/metrics", "/model", "/openapi.json"];

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Answered {
    route: &'static str,
    status: u16,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Route {
    route: &'static str,
}

pub struct Metrics {
    registry: Registry,
    requests: Family<Answered, Counter>,
    durations: Family<Route, Histogram>,
    pub batches: Histogram,
    pub abandoned: Counter,
    pub queued: Gauge,
    pub connections: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        let mut own = Self {
            registry: Registry::with_prefix("foveate"),
            requests: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.002, 2.0, 15))),
            batches: Histogram::new(exponential_buckets(1.0, 2.0, 7)),
            abandoned: Counter::default(),
            queued: Gauge::default(),
            connections: Gauge::default(),
        };
        let registry = &mut own.registry;
        registry.register("requests", "Requests answered", own.requests.clone());
        registry.register("request_duration_seconds", "Time from headers to answer", own.durations.clone());
        registry.register("batch_pictures", "Images in a batch", own.batches.clone());
        registry.register("abandoned", "Images skipped since their caller had gone", own.abandoned.clone());
        registry.register("queued_pictures", "Images waiting or running", own.queued.clone());
        registry.register("connections", "Open connections", own.connections.clone());
        own
    }

    pub fn record(&self, path: &str, status: StatusCode, duration: Duration) {
        let route = ROUTES.into_iter().find(|route| *route == path).unwrap_or("other");
        self.requests.get_or_create(&Answered { route, status: status.as_u16() }).inc();
        self.durations.get_or_create(&Route { route }).observe(duration.as_secs_f64());
    }

    pub fn text(&self) -> Result<String, std::fmt::Error> {
        let mut all = String::new();
        text::encode(&mut all, &self.registry).map(|()| all)
    }
}
