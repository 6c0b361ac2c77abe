//! The server, through its socket.

use std::fs;
use std::io::{Read, Write};
use std::process::Stdio;

use foveate::{Model, Picture, RefinementHead, Storage};
use serde_json::{Value, json};

use crate::client::{Answer, Server};
use crate::support::TestDirectory;

const MODEL: &str = "--model tiny.safetensors --device cpu --threads 2";
const PICTURE: &str = "shapes/JPEGImages/00000.jpg";
const FORM: &str = "POST /detect\nContent-Type: multipart/form-data; boundary=EDGE";

fn serve(directory: &TestDirectory, flags: &str) -> Server {
    let mut command = directory.command(&format!("serve --port 0 {MODEL} {flags}"));
    Server::start(command.env_remove("FOVEATE_TOKEN").stderr(Stdio::null()))
}

/// A form of parts, each with what follows `form-data;` and its bytes.
fn form(parts: &[(&str, &[u8])]) -> Vec<u8> {
    let part = |(names, bytes): &(&str, &[u8])| {
        [format!("--EDGE\r\nContent-Disposition: form-data; {names}\r\n\r\n").as_bytes(), bytes, b"\r\n"]
            .concat()
    };
    parts.iter().flat_map(part).chain(*b"--EDGE--\r\n").collect()
}

fn chunked(bytes: &[u8]) -> Vec<u8> {
    let chunk = |data: &[u8]| [format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat();
    bytes.chunks(999).chain([&[][..]]).flat_map(chunk).collect()
}

/// The header of a BMP file, which can state any size.
fn stating(width: u32, height: u32) -> Vec<u8> {
    let words = [0, 0, 54, 40, width, height, 24 << 16 | 1, 0, 0, 0, 0, 0, 0];
    b"BM".iter().copied().chain(words.into_iter().flat_map(u32::to_le_bytes)).collect()
}

/// A grey TIFF of 16 by 16 pixels, in one tile that is a gigabyte wide.
fn wide_tile() -> Vec<u8> {
    let tags = [(256, 16), (257, 16), (258, 8), (262, 1), (322, 1 << 30), (323, 16), (324, 8), (325, 16)];
    let entries = tags.into_iter().flat_map(|(tag, value)| [4 << 16 | tag, 1, value]).chain([0]);
    b"II*\0\x08\0\0\0\x08\0".iter().copied().chain(entries.flat_map(u32::to_le_bytes)).collect()
}

#[test]
fn every_way_to_send_an_image_gives_the_commands_boxes() {
    let directory = TestDirectory::new(4);
    let (server, file) = (serve(&directory, "--conf 0.01"), directory.read(PICTURE));
    let expected = directory.json(&format!("detect {PICTURE} {MODEL} --conf 0.01"));
    assert!(!expected["detections"].as_array().unwrap().is_empty());
    for kind in ["image/png", "application/x-www-form-urlencoded", "multipart/form-data"] {
        let request = format!("POST /detect?name={PICTURE}\nContent-Type: {kind}");
        assert_eq!(server.ask(&request, &file).json(), expected);
    }
    let request = format!("POST /detect?name={PICTURE}\nTransfer-Encoding: chunked");
    assert_eq!(server.ask(&request, &chunked(&file)).json(), expected);
    let named = format!("name=\"any\"; filename=\"{PICTURE}\"");
    assert_eq!(server.ask(FORM, &form(&[(&named, &file)])).json(), expected);
    let strict = server.ask(FORM, &form(&[("name=\"file\"", &file), ("name=\"conf\"", b"1")])).json();
    assert_eq!(strict, json!({"image": "upload", "width": 64, "height": 64, "detections": []}));

    let explained = server.ask("POST /explain", &file).json();
    assert_eq!((&explained["detections"], &explained["maps"]), (&expected["detections"], &json!([])));
    assert!(explained["picture"].as_str().unwrap().starts_with("data:image/jpeg;base64,/9j/"));
}

#[test]
fn a_large_photograph_gives_the_commands_boxes_too() {
    let directory = TestDirectory::new(1);
    let levels = (0..1803 * 1201 * 3_u64).map(|at| (at * at / 9973) as u8).collect();
    let file = Picture::from_rgb(1803, 1201, levels).unwrap().to_jpeg(60).unwrap();
    fs::write(directory.path("large.jpg"), &file).unwrap();
    let expected = directory.json(&format!("detect large.jpg {MODEL} --conf 0.01"));
    let server = serve(&directory, "--conf 0.01");
    assert_eq!(server.ask("POST /detect?name=large.jpg", &file).json(), expected);
    assert_eq!(server.ask("POST /explain", &file).json()["detections"], expected["detections"]);
}

#[test]
fn a_refinement_head_shows_the_commands_glimpses() {
    let directory = TestDirectory::with_trained_model();
    let model = Model::open(directory.path("trained.safetensors")).unwrap();
    let model = model.with_refinement_head(RefinementHead::default_head(), 0).unwrap();
    model.save(directory.path("tiny.safetensors"), Storage::F32).unwrap();
    let server = serve(&directory, "");
    assert_eq!(server.ask("GET /model", b"").json()["traces"], true);

    let mut count = 0;
    for image in (0..4).map(|number| format!("shapes/JPEGImages/{number:05}.jpg")) {
        let explained = directory.json(&format!("explain {image} {MODEL} --out why"));
        let looks = explained["detections"].as_array().unwrap().iter().enumerate();
        // One writes each number as an `f64`, and the other as an `f32`.
        let boxes =
            |found: &Value| serde_json::from_value::<Vec<[f32; 4]>>(found["glimpses"].clone()).unwrap();
        let expected: Vec<_> = looks
            .map(|(at, found)| (json!(at), boxes(found)))
            .filter(|(_, boxes)| !boxes.is_empty())
            .collect();
        let served = server.ask("POST /explain", &directory.read(&image)).json();
        let traces = served["traces"].as_array().unwrap().iter();
        assert_eq!(
            traces.map(|trace| (trace["detection"].clone(), boxes(trace))).collect::<Vec<_>>(),
            expected
        );
        count += expected.len();
    }
    assert!(count > 0);
}

#[test]
fn callers_at_once_each_get_their_own_image_and_thresholds() {
    let directory = TestDirectory::new(4);
    let server = serve(&directory, "");
    let mut waiting = Vec::new();
    for (conf, iou) in [(0.001, 0.9), (0.001, 0.0), (0.018, 0.9)] {
        let lines = directory.run(&format!("detect shapes --json {MODEL} --conf {conf} --iou {iou}"), 0).0;
        for line in lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
            let name = line["image"].as_str().unwrap();
            let file = directory.read(name);
            waiting.push((
                server.begin(&format!("POST /detect?conf={conf}&iou={iou}&name={name}"), file.len()),
                file,
                line,
            ));
        }
    }
    assert_ne!(waiting[0].2, waiting[waiting.len() / 3].2);
    waiting.iter_mut().for_each(|(stream, file, _)| stream.write_all(file).unwrap());
    for (stream, _, line) in waiting {
        assert_eq!(Answer::after(stream, b"").json(), line);
    }
}

#[test]
fn bad_requests_are_told_why() {
    let directory = TestDirectory::new(1);
    let (server, file) = (serve(&directory, "--max-megabytes 1 --max-megapixels 2"), directory.read(PICTURE));
    let part = ("name=\"file\"; filename=\"a.jpg\"", &file[..]);
    let cases = [
        ("POST /detect", vec![], 400, "empty"),
        ("POST /detect?conf=2", file.clone(), 400, "conf is not a number from 0 to 1"),
        ("POST /detect?iou=NaN", file.clone(), 400, "iou is not a number"),
        (&format!("POST /detect?path={PICTURE}"), vec![], 400, "unknown parameter \"path\""),
        ("POST /detect", PICTURE.into(), 415, "not a JPEG"),
        (FORM, form(&[part, part]), 400, "several files"),
        (FORM, form(&[]), 400, "no file"),
        (FORM, form(&[part])[..200].to_vec(), 400, "the form cannot be read"),
        ("POST /detect", file[..file.len() - 200].to_vec(), 422, "cut short"),
        ("POST /detect", wide_tile(), 422, "tiles are far wider"),
        ("POST /explain", stating(100, 100), 422, "cannot decode"),
        ("POST /detect", stating(2000, 1001), 413, "2000x1001, over the limit of 2 megapixels"),
        ("POST /detect", stating(60_000, 60_000), 413, "2 megapixels"),
        (
            "POST /detect",
            Picture::from_rgb(70_000, 1, vec![0; 210_000]).unwrap().to_png().unwrap(),
            413,
            "a side",
        ),
        ("POST /detect", vec![0; 30_000_000], 413, "1 MB"),
        ("POST /detect\nTransfer-Encoding: chunked", chunked(&vec![0; 1_000_001]), 413, "1 MB"),
        ("GET /detect", vec![], 405, "POST /detect"),
        ("GET /../tiny.safetensors", vec![], 404, "no such path"),
        ("POST /detect\nOrigin: https://other.test", file.clone(), 403, "other sites"),
        ("OPTIONS /detect\nOrigin: https://other.test", vec![], 403, "other sites"),
        ("GET /model\nHost: rebound.test", vec![], 403, "Host"),
    ];
    for (request, body, status, cause) in cases {
        server.ask(request, &body).assert_fails(status, cause);
    }
    assert_eq!(server.ask("POST /detect", &file).json()["width"], 64);
    server.await_metric("foveate_requests_total{route=\"/detect\",status=\"413\"} 5");
    server.await_metric("foveate_requests_total{route=\"other\",status=\"404\"} 1");
    server.await_metric("foveate_queued_pictures 0");
}

#[cfg(unix)]
#[test]
fn no_upload_starts_a_program() {
    use std::os::unix::fs::PermissionsExt;

    // A container that describes one image of 8x8 pixels, and has no coded data.
    let heic = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic\0\0\0\x52meta\0\0\0\0\0\0\0\x0epitm\0\0\0\0\0\x01\
        \0\0\0\x38iprp\0\0\0\x1cipco\0\0\0\x14ispe\0\0\0\0\0\0\0\x08\0\0\0\x08\
        \0\0\0\x14ipma\0\0\0\0\0\0\0\x01\0\x01\x01\x01";
    let directory = TestDirectory::new(1);
    fs::write(directory.path("ffmpeg"), "#!/bin/sh\n: > started\n").unwrap();
    fs::set_permissions(directory.path("ffmpeg"), fs::Permissions::from_mode(0o755)).unwrap();
    let server = Server::start(
        directory
            .command(&format!("serve --port 0 {MODEL}"))
            .env("PATH", directory.path(""))
            .stderr(Stdio::null()),
    );
    // The second starts as a BMP does, and is still taken for HEIC.
    for file in [heic.to_vec(), [b"BM", &heic[2..]].concat()] {
        server.ask("POST /detect", &file).assert_fails(415, "convert HEIC");
    }
    assert!(!directory.path("started").exists());

    fs::write(directory.path("photo.heic"), heic).unwrap();
    directory
        .command(&format!("detect photo.heic {MODEL}"))
        .env("PATH", directory.path(""))
        .output()
        .unwrap();
    assert!(directory.path("started").exists(), "the command does use it");
}

#[test]
fn stalled_uploads_hold_neither_queue_slots_nor_the_memory_that_they_state() {
    let directory = TestDirectory::new(1);
    let (server, file) = (serve(&directory, "--queue 1"), directory.read(PICTURE));
    let _stalled: Vec<_> = (0..20).map(|_| server.begin_upload(64_000_000)).collect();
    let mut slow = server.begin_upload(file.len());
    slow.write_all(&file[..100]).unwrap();
    assert_eq!(server.ask("POST /detect", &file).json()["width"], 64);
    assert_eq!(Answer::after(slow, &file[100..]).json()["width"], 64);
}

#[test]
fn an_upload_that_stalls_with_the_memory_full_is_aborted() {
    let directory = TestDirectory::new(1);
    let (server, file) = (serve(&directory, "--max-megabytes 512 --timeout 600"), directory.read(PICTURE));
    let mut stalled = server.begin_upload(512_000_000);
    std::io::copy(&mut std::io::repeat(0).take(511_999_999), &mut stalled).unwrap();
    assert_eq!(server.ask("POST /detect", &file).json()["width"], 64);
    Answer::after(stalled, b"").assert_fails(408, "stalled after 511999999 bytes");
}

#[test]
fn connections_are_limited_in_number_and_time() {
    let directory = TestDirectory::new(1);
    let server = serve(&directory, "--max-connections 1");
    let _idle = server.connect();
    server.ask("GET /health", b"").assert_fails(503, "too many connections");

    let server = serve(&directory, "--timeout 1");
    let (mut slow_head, slow_body) = (server.connect(), server.begin("POST /detect", 100));
    slow_head.write_all(b"POST /detect HTTP/1.1\r\nHo").unwrap();
    Answer::after(slow_body, b"half").assert_fails(408, "took over 1 s");
    assert_eq!(slow_head.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_token_guards_all_but_the_page_and_is_never_printed() {
    let directory = TestDirectory::new(1);
    fs::write(directory.path("token.txt"), "\u{feff}s3cret\r\n").unwrap();
    for (flags, variable) in
        [("", "s3cret"), ("--token-file token.txt", "other"), ("--token s3cret", "other")]
    {
        let mut command = directory.command(&format!("serve --port 0 {MODEL} {flags}"));
        let mut server = Server::start(command.env("FOVEATE_TOKEN", variable).stderr(Stdio::piped()));
        for request in ["POST /detect", "POST /explain", "GET /model", "GET /metrics"] {
            server.ask(request, b"").assert_fails(401, "needs its token");
            for wrong in ["other", "s3cre", "s3cret2"] {
                server
                    .ask(&format!("{request}\nAuthorization: Bearer {wrong}"), b"")
                    .assert_fails(401, "wrong");
            }
        }
        for path in ["/", "/page.js", "/health", "/openapi.json"] {
            assert_eq!(server.ask(&format!("GET {path}"), b"").status, 200);
        }
        let proxied = "POST /detect\nAuthorization: bearer s3cret\nHost: a.test\nOrigin: https://";
        server.ask(&format!("{proxied}a.test"), &directory.read(PICTURE)).json();
        server.ask(&format!("{proxied}other.test"), b"").assert_fails(403, "other sites");

        server.child.kill().unwrap();
        assert!(!std::io::read_to_string(server.child.stderr.take().unwrap()).unwrap().contains("s3cret"));
    }
}

#[test]
fn a_server_that_would_be_open_or_cannot_listen_does_not_start() {
    let directory = TestDirectory::new(1);
    fs::write(directory.path("empty.txt"), "\n").unwrap();
    directory.assert_fails("serve --port 0 --host 0.0.0.0", 2, "needs a token");
    directory.assert_fails("serve --port 0 --host ::", 2, "needs a token");
    directory.assert_fails("serve --port 0 --token-file empty.txt", 2, "one or more");
    directory.assert_fails("serve --port 0 --token-file missing.txt", 1, "missing.txt");
    let first = serve(&directory, "");
    let port = first.address.strip_prefix("127.0.0.1:").unwrap();
    directory.assert_fails(&format!("serve --port {port}"), 1, "cannot listen on 127.0.0.1");
}

#[cfg(unix)]
#[test]
fn a_signal_finishes_what_is_in_flight() {
    let directory = TestDirectory::new(1);
    for signal in ["INT", "TERM"] {
        let (mut server, file) = (serve(&directory, ""), directory.read(PICTURE));
        let (mut idle, uploading) = (server.connect(), server.begin_upload(file.len()));
        let kill = format!("kill -{signal} {}", server.child.id());
        assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!(idle.read(&mut [0]).unwrap(), 0, "the shutdown has begun");
        drop(idle);
        assert_eq!(Answer::after(uploading, &file).json()["height"], 64);
        assert_eq!(server.child.wait().unwrap().code(), Some(0));
    }
}

#[test]
fn the_description_fits_the_answers() {
    let directory = TestDirectory::new(1);
    let server = serve(&directory, "--conf 0.25");
    let (text, file) = (server.ask("GET /openapi.json", b""), directory.read(PICTURE));
    let description = text.json();
    for reference in text.body.split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(description.pointer(pointer).is_some(), "{pointer}");
    }
    for (path, methods) in description["paths"].as_object().unwrap() {
        let answer = match methods.get("post") {
            Some(_) => server.ask(&format!("POST {path}"), &file),
            None => server.ask(&format!("GET {path}"), b""),
        };
        assert_eq!(answer.status, 200, "{path}");
        assert!(answer.head.contains("content-security-policy: default-src 'none';"));
    }
    let keys = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    let schema = &description["components"]["schemas"]["Detections"]["properties"];
    assert_eq!(keys(schema), keys(&server.ask("POST /detect", &file).json()));
    let model = server.ask("GET /model", b"").json();
    assert_eq!(model["classes"], directory.json("info tiny.safetensors")["classes"]);
    assert_eq!(model["thresholds"], json!([0.25, 0.25, 0.25]));
}

#[test]
fn each_shell_gets_completions() {
    let directory = TestDirectory::new(1);
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = directory.run(&format!("completions {shell}"), 0).0;
        assert!(script.contains("serve") && script.contains("token-file"), "{shell}");
    }
}
