//! The cache and the configuration. The command's tests cover the requests.

use std::fs;

use foveate_data::write_atomic;
use ureq::http::{HeaderMap, HeaderName, HeaderValue};

use super::download::parse_retry_seconds;
use super::*;
use crate::nn::backbones::Backbone;

/// The content is `abc`, the first test vector of FIPS 180.
const PINNED: PinnedFile = PinnedFile {
    repository: "owner/name",
    revision: "0123",
    sha256: "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
};
const SNAPSHOT: &str = "hub/models--owner--name/snapshots/0123/model.safetensors";

fn create_config(home: &Path, variables: &[(&str, &str)]) -> Config {
    let get_variable = |name: &str| match name {
        "HF_HOME" => Some(home.into()),
        _ => variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into()),
    };
    Config::from_variables(get_variable).unwrap()
}

#[test]
fn every_backbone_repository_is_pinned() {
    for repository in Backbone::ALL.iter().filter_map(|backbone| backbone.repository()) {
        let pinned = find_pinned_file(repository).unwrap();
        assert_eq!((pinned.revision.len(), pinned.sha256.len()), (40, 64));
    }
}

#[test]
fn offline_mode_uses_only_an_intact_cached_file() {
    let blob = format!("hub/models--owner--name/blobs/{}", PINNED.sha256);
    for relative_path in [SNAPSHOT, &blob, "foveate/owner--name.safetensors"] {
        let home = tempfile::tempdir().unwrap();
        let config = create_config(home.path(), &[("HF_HUB_OFFLINE", "true")]);
        let path = home.path().join(relative_path);
        write_atomic(&path, "abd").unwrap();
        assert!(PINNED.fetch(&config).unwrap_err().to_string().contains("HF_HUB_OFFLINE is set"));
        write_atomic(&path, "abc").unwrap();
        assert_eq!(PINNED.fetch(&config).unwrap(), path);
    }
}

#[test]
fn a_download_replaces_a_corrupt_cached_file_and_is_made_once() {
    let (home, listener) =
        (tempfile::tempdir().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let config =
        create_config(home.path(), &[("HF_ENDPOINT", &format!("http://{}", listener.local_addr().unwrap()))]);
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        io::BufRead::lines(io::BufReader::new(&stream)).find(|line| line.as_ref().unwrap().is_empty());
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc").unwrap();
    });
    let path = home.path().join(SNAPSHOT);
    write_atomic(&path, "ab").unwrap();
    assert_eq!(PINNED.fetch(&config).unwrap(), path);
    server.join().unwrap();
    assert_eq!(fs::read(PINNED.fetch(&config).unwrap()).unwrap(), b"abc");
}

#[test]
fn variables_have_the_precedence_of_huggingface_hub() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("token"), "stored\n").unwrap();
    let config = create_config(home.path(), &[("HF_HUB_OFFLINE", "0"), ("HF_HUB_CACHE", "")]);
    assert_eq!((config.is_offline, config.token.as_deref()), (false, Some("stored")));
    assert_eq!(config.cache_directory, home.path().join("hub"));
    let config = create_config(home.path(), &[("HF_TOKEN", "given"), ("HF_HUB_CACHE", "elsewhere")]);
    assert_eq!((config.token.as_deref(), &*config.cache_directory), (Some("given"), Path::new("elsewhere")));
    assert_eq!(create_config(home.path(), &[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).token, None);
}

#[test]
fn the_retry_delay_comes_from_either_header() {
    for (name, value, expected) in [
        ("retry-after", "7", Some(7)),
        ("retry-after", "soon", None),
        ("ratelimit", "\"resolvers\";r=0;t=55", Some(55)),
        ("ratelimit", "\"resolvers\";r=2999;t=55", None),
    ] {
        let headers =
            HeaderMap::from_iter([(HeaderName::from_static(name), HeaderValue::from_static(value))]);
        assert_eq!(parse_retry_seconds(&headers), expected, "{name}: {value}");
    }
}
