//! Who may call: not another site's page, and with a token only those who know it.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};

use crate::api_error::ApiError;
use crate::settings::Token;

pub fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

/// A header's text. One that is not ASCII is there, and equal to nothing.
fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

/// Refuses what a browser sends for another site's page.
pub fn check_site(headers: &HeaderMap, has_token: bool) -> Result<(), ApiError> {
    let forbidden = |cause: &str| Err(ApiError::new(StatusCode::FORBIDDEN, cause));
    let (host, site) = (text(headers, HOST.as_str()), text(headers, "sec-fetch-site"));
    // A site can point its own name at 127.0.0.1, and is then of the same origin. It cannot know a token.
    if !has_token && !host.is_none_or(names_loopback) {
        return forbidden("without a token, the Host must be localhost or a loopback address");
    }
    let is_foreign = matches!(site, Some("cross-site" | "same-site"));
    let is_own = match text(headers, ORIGIN.as_str()) {
        // Any site may link to the page.
        None => !is_foreign || text(headers, "sec-fetch-dest") == Some("document"),
        Some(origin) => {
            let authority = origin.split_once("://").map(|(_, authority)| authority);
            let is_host = authority.zip(host).is_some_and(|(one, other)| one.eq_ignore_ascii_case(other));
            // A proxy may rewrite the Host. A page can add a header only for its own origin, since no
            // preflight is ever granted.
            let is_vouched = site == Some("same-origin") || headers.contains_key("x-requested-with");
            !is_foreign && (is_host || (has_token && is_vouched))
        }
    };
    if is_own { Ok(()) } else { forbidden("requests from other sites' pages are refused") }
}

fn names_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(is_loopback)
    })
}

pub fn check_token(headers: &HeaderMap, token: &Token) -> Result<(), ApiError> {
    let cause = match text(headers, AUTHORIZATION.as_str()).and_then(|value| value.split_once(' ')) {
        Some((scheme, candidate)) if scheme.eq_ignore_ascii_case("bearer") => {
            match token.matches(candidate.trim()) {
                true => return Ok(()),
                false => "the token is wrong",
            }
        }
        _ => "this server needs its token, as the header `Authorization: Bearer TOKEN`",
    };
    Err(ApiError::new(StatusCode::UNAUTHORIZED, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_servers_own_page_and_programs_pass() {
        // Whether each passes without a token, and with one.
        let cases = [
            ("", [true, true]),
            ("host=localhost:9", [true, true]),
            ("host=[::1]:9 origin=http://[::1]:9", [true, true]),
            ("host=127.0.0.1:9 origin=http://127.0.0.1:9 sec-fetch-site=same-origin", [true, true]),
            ("host=127.0.0.1:9 sec-fetch-site=cross-site sec-fetch-dest=document", [true, true]),
            ("host=127.0.0.1:9 sec-fetch-site=cross-site sec-fetch-dest=image", [false, false]),
            ("host=127.0.0.1:9 origin=http://127.0.0.1:8", [false, false]),
            ("host=127.0.0.1:9 origin=null", [false, false]),
            ("host=127.0.0.1:9 origin=https://other.test", [false, false]),
            (
                "host=a.test origin=https://b.a.test sec-fetch-site=same-site x-requested-with=x",
                [false, false],
            ),
            // A rebound name, or a proxy that keeps the Host.
            ("host=a.test:9 origin=http://a.test:9", [false, true]),
            ("host=localhost.a.test", [false, true]),
            ("host=127.0.0.1.a.test", [false, true]),
            // A proxy that rewrites it.
            ("host=127.0.0.1:9 origin=https://a.test sec-fetch-site=same-origin", [false, true]),
            ("host=127.0.0.1:9 origin=http://a.test x-requested-with=foveate", [false, true]),
        ];
        for (case, expected) in cases {
            let pairs = case.split_whitespace().filter_map(|pair| pair.split_once('='));
            let headers =
                pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            assert_eq!([false, true].map(|token| check_site(&headers, token).is_ok()), expected, "{case}");
        }
    }
}
