//! `import`, `export` and `explain`, and downloading a backbone.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use foveate::Picture;

use crate::support::TestDirectory;

const IMPORT: &str = "import a.cfg a.weights --names a.names --out a.safetensors";

/// A place with a Darknet model of four convolutions, whose weights file has `floats` values.
fn create_darknet_directory(floats: usize) -> TestDirectory {
    let directory = TestDirectory::new(8);
    let stem = "[net]\nwidth=32\nheight=32\n[convolutional]\nfilters=2\n[maxpool]\nstride=8\n";
    let head = "[convolutional]\nfilters=6\nactivation=linear\n[yolo]\nanchors=9,9\nclasses=1\n";
    fs::write(directory.path("a.cfg"), [stem, &"[convolutional]\nfilters=2\n".repeat(2), head].concat())
        .unwrap();
    fs::write(directory.path("a.names"), "thing\n").unwrap();
    let header = [0u32, 2, 0, 0, 0].map(u32::to_le_bytes).concat();
    fs::write(directory.path("a.weights"), [header, 0.5f32.to_le_bytes().repeat(floats)].concat()).unwrap();
    fs::write(directory.path("a.png"), Picture::from_rgb(8, 6, vec![90; 144]).unwrap().to_png().unwrap())
        .unwrap();
    directory
}

#[test]
fn an_imported_model_detects_takes_attention_and_exports() {
    let directory = create_darknet_directory(8 + 6 + 6 + 18);
    assert_eq!(directory.run(IMPORT, 0).1, "");
    directory.assert_fails(IMPORT, 1, "already exists");
    assert_eq!(directory.json("detect a.png --model a.safetensors")["detections"][0]["class"], "thing");

    directory.assert_fails("explain a.png --model a.safetensors --out why", 1, "--attention aca-asa");
    directory.run(
        "train shapes --from a.safetensors --attention aca-asa --size 32 --epochs 1 --device cpu --out run",
        0,
    );
    let figures = directory.json("explain a.png --model run --out why");
    assert!((figures["balances"][0]["maximum"].as_f64().unwrap() - 0.5).abs() < 0.1);
    assert_eq!(Picture::size_of(directory.path("why/a-map1.jpg")).unwrap(), (8, 6));
    // A missing image is reported, the other is done, and no earlier file is replaced.
    directory.assert_fails("explain gone.png a.png --model run --out why", 1, "gone.png");
    assert_eq!(directory.read("why/a-map1-2.jpg"), directory.read("why/a-map1.jpg"));

    directory.assert_fails("export run --out a.tflite", 1, "cannot export as .tflite");
    directory.run("export run --out a.onnx", 0);
    let whole = directory.read("a.onnx");
    directory.assert_fails("export run --out a.onnx --raw", 1, "already exists");
    assert_eq!(directory.read("a.onnx"), whole);
    directory.run("export run --out a.onnx --raw --force", 0);
    assert!(directory.read("a.onnx").len() < whole.len());
}

#[test]
fn short_weights_are_a_backbone_or_an_error() {
    assert!(create_darknet_directory(8).run(IMPORT, 0).1.contains("only a backbone"));
    let directory = create_darknet_directory(30);
    directory.assert_fails(IMPORT, 1, "a.weights: has 140 bytes, where the .cfg needs 172");
    assert!(!directory.path("a.safetensors").exists());
}

/// Reads one request, sends `status` with a short body, and returns the request's head in lower case.
fn respond(mut stream: TcpStream, status: &str) -> String {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: 6\r\n\r\n<html>").unwrap();
    head.join("\n").to_lowercase()
}

/// The error of a training that needs a download, in an environment of only `variables`.
fn get_download_error(directory: &TestDirectory, variables: &[(&str, &str)]) -> String {
    let mut command = directory.command("train shapes --arch ssd --device cpu --out run");
    let inherited = std::env::vars_os().map(|(name, _)| name).filter(|name| {
        let name = name.to_string_lossy().to_uppercase();
        name.starts_with("HF_") || name.ends_with("_PROXY")
    });
    for name in inherited {
        command.env_remove(name);
    }
    let output =
        command.env("HF_HOME", directory.path("home")).envs(variables.iter().copied()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_download_is_pinned_authenticated_retried_and_verified() {
    let (directory, listener) = (TestDirectory::new(8), TcpListener::bind("127.0.0.1:0").unwrap());
    let endpoint = format!("http://{}/", listener.local_addr().unwrap());
    let statuses = [
        "404 Not Found",
        "429 Too Many Requests\r\nRetry-After: 0",
        "503 Service Unavailable\r\nRetry-After: 0",
        "401 Unauthorized",
        "200 OK",
    ];
    let server = thread::spawn(move || statuses.map(|status| respond(listener.accept().unwrap().0, status)));
    let get_error = |variables: &[(&str, &str)]| {
        get_download_error(&directory, &[&[("HF_ENDPOINT", endpoint.as_str())], variables].concat())
    };
    let error = get_error(&[("HF_HUB_OFFLINE", "1"), ("HF_HUB_CACHE", "elsewhere")]);
    assert!(error.contains("HF_HUB_OFFLINE is set") && error.contains("as elsewhere"), "{error}");
    assert!(get_error(&[("ALL_PROXY", "gopher://127.0.0.1")]).contains("ALL_PROXY is not"));
    assert!(get_error(&[]).contains("HTTP 404"));
    let error = get_error(&[("HF_TOKEN", "hf_secret")]);
    assert!(error.contains("the response has SHA-256") && !error.contains("hf_secret"), "{error}");
    assert_eq!(foveate_data::files::walk(&directory.path("home")).count(), 0);

    let requests = server.join().unwrap();
    let revision = requests[0].split('/').nth(4).unwrap();
    assert!(revision.len() == 40 && requests[0].starts_with("get /timm/mobilenetv2_100.ra_in1k/resolve/"));
    let has_token = requests.map(|request| request.contains("authorization: bearer hf_secret"));
    assert_eq!(has_token, [false, true, true, true, false]);
}

#[test]
fn a_download_goes_through_a_socks_proxy() {
    let [proxy, origin] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let (proxy_url, port) =
        (format!("socks5://{}", proxy.local_addr().unwrap()), origin.local_addr().unwrap().port());
    // A direct connection gets another status.
    thread::spawn(move || respond(origin.accept().unwrap().0, "404 Not Found"));
    let server = thread::spawn(move || {
        let (mut stream, mut greeting, mut request) = (proxy.accept().unwrap().0, [0; 2], [0; 10]);
        stream.read_exact(&mut greeting).unwrap();
        stream.read_exact(&mut vec![0; greeting[1].into()]).unwrap();
        stream.write_all(&[5, 0]).unwrap();
        stream.read_exact(&mut request).unwrap();
        stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
        respond(stream, "410 Gone");
        request
    });
    let endpoint = format!("http://127.0.0.1:{port}");
    let error =
        get_download_error(&TestDirectory::new(8), &[("HF_ENDPOINT", &endpoint), ("ALL_PROXY", &proxy_url)]);
    assert!(error.contains("HTTP 410"), "{error}");
    assert_eq!(server.join().unwrap()[4..], [[127, 0, 0, 1].as_slice(), &port.to_be_bytes()].concat());
}
