//! From a request to an image's file and its options.

use std::future::poll_fn;
use std::pin::Pin;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::multipart::MultipartError;
use axum::extract::{FromRequest, Multipart, Query, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::{StatusCode, Uri};
use foveate::Thresholds;
use tokio::time::{Instant, timeout_at};
use utoipa::{IntoParams, ToSchema};

use crate::api_error::ApiError;
use crate::budget::{MIN_PROGRESS_BYTES, Reservation, STALL_TIMEOUT};

/// What a request may say besides its image.
#[derive(Debug, Default, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Options {
    /// The confidence threshold; by default the server's, or the model's own for each class.
    #[param(minimum = 0, maximum = 1)]
    conf: Option<f32>,
    /// The overlap above which the lesser of two boxes of a class is dropped.
    #[param(minimum = 0, maximum = 1)]
    iou: Option<f32>,
    /// What the answer calls the image; by default the form's file name, or `upload`.
    name: Option<String>,
}

/// An image's file: JPEG, PNG, BMP, WebP or TIFF.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct File(pub Bytes);

/// A form with one image.
#[derive(ToSchema)]
pub struct Form {
    pub file: File,
}

impl Options {
    pub fn of(uri: &Uri) -> Result<Self, ApiError> {
        let Query(pairs) =
            Query::<Vec<(String, String)>>::try_from_uri(uri).map_err(ApiError::bad_request)?;
        let mut options = Self::default();
        pairs.iter().try_for_each(|(key, value)| options.set(key, value)).map(|()| options)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), ApiError> {
        let fraction = || {
            let fraction = value.trim().parse().ok().filter(|fraction| (0.0..=1.0).contains(fraction));
            fraction.ok_or_else(|| ApiError::bad_request(format_args!("{key} is not a number from 0 to 1")))
        };
        match key {
            "conf" => self.conf = Some(fraction()?),
            "iou" => self.iou = Some(fraction()?),
            "name" => self.name = Some(value.into()),
            _ => {
                let cause = format!("unknown parameter {key:?}; there are conf, iou and name");
                return Err(ApiError::bad_request(cause));
            }
        }
        Ok(())
    }

    pub fn thresholds(&self, default: Thresholds) -> Thresholds {
        Thresholds {
            confidence: self.conf.or(default.confidence),
            iou_threshold: self.iou.or(default.iou_threshold),
        }
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("upload")
    }
}

/// The size that a request states for its body, or 0.
pub fn stated_size(request: &Request, limit: usize) -> Result<usize, ApiError> {
    within(usize::try_from(request.body().size_hint().lower()).unwrap_or(usize::MAX), limit)
}

fn within(size: usize, limit: usize) -> Result<usize, ApiError> {
    if size > limit {
        let cause = format!("the upload is over the limit of {} MB", limit as f64 / 1e6);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, cause));
    }
    Ok(size)
}

/// The image's file, which is the whole body unless that is a form. A form may set options too.
pub async fn receive(
    mut request: Request,
    options: &mut Options,
    reservation: &mut Reservation,
    limit: usize,
) -> Result<Bytes, ApiError> {
    let bytes = read_body(request.body_mut(), reservation, limit).await?;
    let kind = request.headers().get(CONTENT_TYPE).map(|kind| kind.as_bytes().to_ascii_lowercase());
    // Some clients name a form, and send the bare file.
    let is_form = kind.is_some_and(|kind| kind.starts_with(b"multipart/form-data"))
        && !foveate::Picture::is_built_in(&bytes);
    let file = match is_form {
        true => read_form(request.map(|_| Body::from(bytes)), options).await?.file.0,
        false => bytes.into(),
    };
    if file.is_empty() {
        return Err(ApiError::bad_request(
            "the upload is empty; send an image's bytes, or a form with its file",
        ));
    }
    Ok(file)
}

/// Reads a body of at most `limit` bytes. It is aborted if it stalls while other requests need its memory.
async fn read_body(
    body: &mut Body,
    reservation: &mut Reservation,
    limit: usize,
) -> Result<Vec<u8>, ApiError> {
    let (mut bytes, mut length_at_progress, mut stall_deadline) =
        (Vec::new(), 0, Instant::now() + STALL_TIMEOUT);
    loop {
        let frame =
            match timeout_at(stall_deadline, poll_fn(|context| Pin::new(&mut *body).poll_frame(context)))
                .await
            {
                Ok(Some(frame)) => frame.map_err(|_| ApiError::bad_request("the upload was cut short"))?,
                Ok(None) => return Ok(bytes),
                Err(_) if reservation.blocks_others() => {
                    let cause = format!(
                        "the upload stalled after {} bytes while the server's memory was full",
                        bytes.len()
                    );
                    return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, cause));
                }
                Err(_) => {
                    stall_deadline = Instant::now() + STALL_TIMEOUT / 4;
                    continue;
                }
            };
        let (data, wait_start) = (frame.into_data().unwrap_or_default(), Instant::now());
        reservation.grow_to(within(bytes.len() + data.len(), limit)?).await?;
        // The wait for memory is not the client's delay.
        stall_deadline += wait_start.elapsed();
        bytes.extend_from_slice(&data);
        if bytes.len() >= length_at_progress + MIN_PROGRESS_BYTES {
            (length_at_progress, stall_deadline) = (bytes.len(), Instant::now() + STALL_TIMEOUT);
        }
    }
}

async fn read_form(request: Request, options: &mut Options) -> Result<Form, ApiError> {
    let damaged = |cause: MultipartError| {
        ApiError::bad_request(format_args!("the form cannot be read: {}", cause.body_text()))
    };
    let mut fields = Multipart::from_request(request, &()).await.map_err(ApiError::bad_request)?;
    let mut form = None;
    while let Some(field) = fields.next_field().await.map_err(damaged)? {
        let key = field.name().unwrap_or_default().to_owned();
        if field.file_name().is_none() && !["file", "image"].contains(&key.as_str()) {
            options.set(&key, &field.text().await.map_err(damaged)?)?;
        } else if form.is_some() {
            return Err(ApiError::bad_request("the form has several files; send one image in each request"));
        } else {
            options.name = options.name.take().or(field.file_name().map(String::from));
            form = Some(Form { file: File(field.bytes().await.map_err(damaged)?) });
        }
    }
    form.ok_or_else(|| ApiError::bad_request("the form has no file"))
}
