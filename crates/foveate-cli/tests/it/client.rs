//! A running `foveate serve`, and HTTP written out by hand, so that a test can stall or cut it anywhere.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::Value;

/// It is killed when it is dropped.
pub struct Server {
    pub child: Child,
    pub address: String,
}

pub struct Answer {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

impl Server {
    /// Starts a command that has `--port 0`, and waits until it listens.
    pub fn start(command: &mut Command) -> Self {
        let mut server =
            Self { child: command.stdout(Stdio::piped()).spawn().unwrap(), address: String::new() };
        let mut line = String::new();
        BufReader::new(server.child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        server.address = line.trim().strip_prefix("Listening on http://").expect("it has started").into();
        server
    }

    pub fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream
    }

    /// Sends the head of a request. Its first line is such as `GET /`, and any others are headers.
    pub fn begin(&self, request: &str, length: usize) -> TcpStream {
        let (mut stream, mut lines) = (self.connect(), request.lines());
        let mut head = format!("{} HTTP/1.1\r\nConnection: close\r\n", lines.next().unwrap());
        if !request.contains("Host:") {
            head += &format!("Host: {}\r\n", self.address);
        }
        if !request.contains("chunked") {
            head += &format!("Content-Length: {length}\r\n");
        }
        head.extend(lines.chain([""]).flat_map(|line| [line, "\r\n"]));
        stream.write_all(head.as_bytes()).unwrap();
        stream
    }

    /// Sends the head of a request to `/detect`, and waits until the server reads its body.
    pub fn begin_upload(&self, length: usize) -> TcpStream {
        let (mut stream, mut interim) = (self.begin("POST /detect\nExpect: 100-continue", length), [0; 25]);
        stream.read_exact(&mut interim).unwrap();
        assert_eq!(String::from_utf8_lossy(&interim), "HTTP/1.1 100 Continue\r\n\r\n");
        stream
    }

    /// Sends all of the body before it reads, as most clients do.
    pub fn ask(&self, request: &str, body: &[u8]) -> Answer {
        Answer::after(self.begin(request, body.len()), body)
    }

    /// Waits until the metrics have this line.
    #[track_caller]
    pub fn await_metric(&self, line: &str) {
        let has_it = |_| {
            std::thread::sleep(Duration::from_millis(5));
            self.ask("GET /metrics", b"").body.lines().any(|own| own == line)
        };
        assert!((0..4000).any(has_it), "no {line} in {}", self.ask("GET /metrics", b"").body);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

impl Answer {
    /// Sends the rest of a request, and reads until the server closes.
    pub fn after(mut stream: TcpStream, rest: &[u8]) -> Self {
        let mut text = String::new();
        stream.write_all(rest).and_then(|()| stream.read_to_string(&mut text)).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn assert_fails(&self, status: u16, cause: &str) {
        let refusal: Value = serde_json::from_str(&self.body).unwrap();
        assert_eq!(self.status, status, "{refusal}");
        assert!(refusal["error"].as_str().unwrap().contains(cause), "{refusal}");
        assert!(self.head.contains("content-type: application/json"), "{}", self.head);
        assert_eq!(self.head.contains("retry-after: 1"), status == 503, "{}", self.head);
    }
}
