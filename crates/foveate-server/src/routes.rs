//! What each path answers, and what every answer has in common.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::header::{self, CONTENT_TYPE};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use foveate::Thresholds;
use foveate::json::Detections;
use tokio::time::timeout;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::{IntoResponses, OpenApi};

use crate::answers::{Explained, Health, ModelInfo};
use crate::api_error::ApiError;
use crate::budget::{MemoryBudget, Reservation};
use crate::guard;
use crate::metrics::Metrics;
use crate::queue::{Outcome, Queue, Task};
use crate::settings::{Limits, Token};
use crate::upload::{self, File, Form, Options};

/// The page's files: path, type and text.
const PAGE: [(&str, &str, &str); 5] = [
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("../page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("../page/page.js")),
    ("/draw.js", "text/javascript; charset=utf-8", include_str!("../page/draw.js")),
    ("/icon.svg", "image/svg+xml", include_str!("../page/icon.svg")),
];

const EVERY_ANSWER: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
];

/// Marks a request on a connection beyond the limit.
#[derive(Clone, Copy)]
pub struct OverLimit;

/// What all requests share.
pub struct Shared {
    pub model: ModelInfo,
    /// For a request that names none.
    pub thresholds: Thresholds,
    pub token: Option<Token>,
    pub limits: Limits,
    pub queue: Queue,
    pub budget: MemoryBudget,
    pub metrics: Arc<Metrics>,
}

type App = State<Arc<Shared>>;

pub fn router(shared: &Arc<Shared>) -> Router {
    let private = Router::new()
        .route("/detect", post(detect))
        .route("/explain", post(explain))
        .route("/model", get(model))
        .route("/metrics", get(metrics))
        .route_layer(from_fn_with_state(Arc::clone(shared), with_token));
    let page = PAGE.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        router.route(path, get(move || async move { ([(CONTENT_TYPE, kind)], text) }))
    });
    let unknown = "no such path; there are /detect, /explain, /model, /health, /metrics and /openapi.json";
    (private.merge(page))
        .route("/health", get(health))
        .route("/openapi.json", get(description))
        .fallback(move || async move { ApiError::new(StatusCode::NOT_FOUND, unknown) })
        .method_not_allowed_fallback(wrong_method)
        // Uploads have a limit of their own.
        .layer(DefaultBodyLimit::disable())
        .layer(from_fn_with_state(Arc::clone(shared), around))
        .with_state(Arc::clone(shared))
}

async fn around(State(shared): App, request: Request, next: Next) -> Response {
    let (start, uri) = (Instant::now(), request.uri().clone());
    let result = match request.extensions().get::<OverLimit>() {
        Some(OverLimit) => Err(ApiError::busy("the server has too many connections")),
        None => guard::check_site(request.headers(), shared.token.is_some()),
    };
    let mut response = match result {
        Ok(()) => next.run(request).await,
        Err(api_error) => api_error.into_response(),
    };
    response.headers_mut().extend(EVERY_ANSWER.map(|(name, value)| (name, HeaderValue::from_static(value))));
    shared.metrics.record(uri.path(), response.status(), start.elapsed());
    response
}

async fn with_token(State(shared): App, request: Request, next: Next) -> Result<Response, ApiError> {
    shared.token.iter().try_for_each(|token| guard::check_token(request.headers(), token))?;
    Ok(next.run(request).await)
}

async fn wrong_method(method: Method) -> ApiError {
    let cause = format!("this path takes no {method}; images go to POST /detect");
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, cause)
}

#[derive(IntoResponses)]
#[expect(dead_code, reason = "it only describes the API")]
enum ApiErrors {
    /// A wrong parameter or form, or no image.
    #[response(status = 400)]
    Request(ApiError),
    /// The token is missing or wrong.
    #[response(status = 401)]
    Token(ApiError),
    /// Another site's page sent the request.
    #[response(status = 403)]
    Site(ApiError),
    /// The upload took too long.
    #[response(status = 408)]
    Slow(ApiError),
    /// Too many bytes or pixels.
    #[response(status = 413)]
    Large(ApiError),
    /// Not a JPEG, PNG, BMP, WebP or TIFF file.
    #[response(status = 415)]
    Format(ApiError),
    /// The image is damaged.
    #[response(status = 422)]
    Damaged(ApiError),
    /// The server is busy; try again after `Retry-After` seconds.
    #[response(status = 503)]
    Busy(ApiError),
}

/// Finds the objects in an image.
#[utoipa::path(
    post, path = "/detect", tag = "Foveate", params(Options),
    request_body(content((File = "application/octet-stream"), (Form = "multipart/form-data"))),
    responses((status = 200, description = "What was found", body = Detections), ApiErrors),
)]
async fn detect(State(shared): App, request: Request) -> Result<Response, ApiError> {
    run(&shared, request, Task::Detect).await
}

/// Finds the objects in an image, and shows attention maps and glimpses.
#[utoipa::path(
    post, path = "/explain", tag = "Foveate", params(Options),
    request_body(content((File = "application/octet-stream"), (Form = "multipart/form-data"))),
    responses((status = 200, description = "What was found, and how", body = Explained), ApiErrors),
)]
async fn explain(State(shared): App, request: Request) -> Result<Response, ApiError> {
    run(&shared, request, Task::Explain).await
}

async fn run(shared: &Shared, request: Request, task: Task) -> Result<Response, ApiError> {
    let (limits, seconds) = (shared.limits, shared.limits.timeout.as_secs_f64());
    let mut options = Options::of(request.uri())?;
    upload::stated_size(&request, limits.upload_bytes)?;
    // A full queue refuses before the body is read. The slot is not held during the upload, which may stall.
    drop(shared.queue.admit()?);
    let mut reservation = shared.budget.create_reservation();

    let file = timeout(
        limits.timeout,
        upload::receive(request, &mut options, &mut reservation, limits.upload_bytes),
    );
    let slow = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the upload took over {seconds} s"));
    let file = file.await.map_err(slow)??;
    let _slot = shared.queue.admit()?;

    let outcome =
        timeout(limits.timeout, shared.queue.run(file, task, options.thresholds(shared.thresholds)));
    let late = |_| ApiError::busy(format!("no answer was ready within {seconds} s"));
    let Outcome { found, visualizations } = outcome.await.map_err(late)??;

    let (name, classes) = (options.name(), &shared.model.classes);
    let json = match visualizations {
        None => serde_json::to_vec(&Detections::new(name, &found, &[], classes)),
        Some(visualizations) => serde_json::to_vec(&Explained::new(name, &found, classes, visualizations)),
    };
    let mut json = json.map_err(ApiError::internal)?;
    json.push(b'\n');
    reservation.shrink_to(json.len());
    Ok(([(CONTENT_TYPE, "application/json")], Bytes::from_owner(Unsent { json, _reservation: reservation }))
        .into_response())
}

/// An answer keeps its request's reservation until it is sent, which bounds what callers that do not read can hold.
struct Unsent {
    json: Vec<u8>,
    _reservation: Reservation,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

/// Describes the model.
#[utoipa::path(
    get, path = "/model", tag = "Foveate",
    responses((status = 200, description = "Its classes, thresholds and device", body = ModelInfo)),
)]
async fn model(State(shared): App) -> Response {
    Json(&shared.model).into_response()
}

/// Says whether the server is ready. It needs no token.
#[utoipa::path(
    get, path = "/health", tag = "Foveate", security(()),
    responses((status = 200, description = "It is ready", body = Health)),
)]
async fn health(State(shared): App) -> Result<Json<Health>, ApiError> {
    let health = shared.queue.has_worker().then_some(Json(Health { status: "ok" }));
    health.ok_or_else(|| ApiError::internal("the model has stopped"))
}

/// Returns counts and timings for Prometheus.
#[utoipa::path(
    get, path = "/metrics", tag = "Foveate",
    responses((status = 200, description = "Metrics", body = String, content_type = "application/openmetrics-text")),
)]
async fn metrics(State(shared): App) -> Result<Response, ApiError> {
    shared.metrics.queued.set(shared.queue.taken() as i64);
    let text = shared.metrics.text().map_err(ApiError::internal)?;
    Ok(([(CONTENT_TYPE, crate::metrics::CONTENT_TYPE)], text).into_response())
}

#[derive(OpenApi)]
#[openapi(
    info(title = "Foveate", description = "Finds objects in images."),
    paths(detect, explain, model, health, metrics),
    components(schemas(ApiError)),
    security((), ("token" = [])),
)]
struct Description;

async fn description() -> Json<utoipa::openapi::OpenApi> {
    let mut description = Description::openapi();
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("token", scheme);
    Json(description)
}
