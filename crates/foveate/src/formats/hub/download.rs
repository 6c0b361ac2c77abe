//! One HTTP download, with retries and a checksum.

use std::io::Read;
use std::path::Path;
use std::time::Duration;
use std::{env, io, thread};

use foveate_data::files::temporary_beside;
use ureq::http::{HeaderMap, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::copy_and_hash;
use crate::model::tensors::MAX_FILE_BYTES;

const MAX_RETRIES: u32 = 5;
/// The length of Hugging Face's rate limit window.
const MAX_RETRY_SECONDS: u64 = 300;
const PROXY_VARIABLES: [&str; 4] = ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy"];

/// Writes the body at `url` to `path`, only if its SHA-256 is `expected_sha256`.
pub(super) fn download_file(
    url: &str,
    token: Option<&str>,
    path: &Path,
    expected_sha256: &str,
) -> io::Result<()> {
    let body = get_with_retries(&create_agent()?, url, token)?.into_body();
    let mut file = temporary_beside(path)?;
    let sha256 = copy_and_hash(body.into_reader().take(MAX_FILE_BYTES), &mut file)?;
    if sha256 != expected_sha256 {
        return Err(io::Error::other(format!(
            "the response has SHA-256 {sha256}, expected {expected_sha256}"
        )));
    }
    file.persist(path)?;
    Ok(())
}

fn create_agent() -> io::Result<Agent> {
    // ureq ignores a proxy URL that it cannot parse, and would connect directly.
    let variable =
        PROXY_VARIABLES.iter().find(|name| env::var_os(name).is_some_and(|value| !value.is_empty()));
    if let Some(variable) = variable.filter(|_| Proxy::try_from_env().is_none()) {
        return Err(io::Error::other(format!("{variable} is not an http, https, socks4 or socks5 URL")));
    }
    let config = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .http_status_as_error(false)
        .timeout_connect(Some(Duration::from_secs(60)))
        .timeout_recv_response(Some(Duration::from_secs(600)))
        .timeout_recv_body(Some(Duration::from_secs(3600)));
    Ok(config.build().into())
}

/// Retries after 429 and 5xx. ureq does not send the token to the target of a redirect.
fn get_with_retries(agent: &Agent, url: &str, mut token: Option<&str>) -> io::Result<Response<Body>> {
    let mut retry_count = 0;
    loop {
        let request = match token {
            Some(token) => agent.get(url).header("Authorization", format!("Bearer {token}")),
            None => agent.get(url),
        };
        let response = request.call().map_err(io::Error::other)?;
        let status = response.status();
        let is_transient = status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error();
        if status.is_success() {
            return Ok(response);
        } else if status == StatusCode::UNAUTHORIZED && token.is_some() {
            // The repositories are public, so an expired token need not prevent the download.
            token = None;
        } else if is_transient && retry_count < MAX_RETRIES {
            let seconds = parse_retry_seconds(response.headers()).unwrap_or(1 << retry_count);
            thread::sleep(Duration::from_secs(seconds.min(MAX_RETRY_SECONDS)));
            retry_count += 1;
        } else {
            let is_anonymous_limit = status == StatusCode::TOO_MANY_REQUESTS && token.is_none();
            let advice = if is_anonymous_limit { "; HF_TOKEN raises the rate limit" } else { "" };
            return Err(io::Error::other(format!("HTTP {status}{advice}")));
        }
    }
}

/// The delay in `Retry-After`, or in a header such as `RateLimit: "resolvers";r=0;t=55` once no request remains.
pub(super) fn parse_retry_seconds(headers: &HeaderMap) -> Option<u64> {
    let get_header = |name: &str| headers.get(name)?.to_str().ok();
    let parse_rate_limit = || {
        let get_field =
            |key: &str| get_header("ratelimit")?.split(';').find_map(|field| field.trim().strip_prefix(key));
        get_field("t=").filter(|_| get_field("r=") == Some("0"))?.parse().ok()
    };
    get_header("retry-after").and_then(|value| value.trim().parse().ok()).or_else(parse_rate_limit)
}
