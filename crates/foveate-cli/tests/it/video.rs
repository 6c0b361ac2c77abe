//! Videos and streams. A test that needs ffmpeg passes without it, unless `FOVEATE_REQUIRE_FFMPEG` is set.

use std::collections::HashSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use foveate::Picture;
use foveate::video::{Frame, Reader, Source};
use foveate_data::synthetic::Shapes;
use serde_json::Value;

use crate::support::TestDirectory;

const DETECT: &str = "detect --model tiny.safetensors --threads 1";

fn has_ffmpeg() -> bool {
    let is_there = Command::new("ffmpeg").arg("-version").output().is_ok();
    assert!(is_there || std::env::var_os("FOVEATE_REQUIRE_FFMPEG").is_none(), "ffmpeg is not on the PATH");
    is_there
}

/// Runs a line of ffmpeg or ffprobe, which is split at spaces.
#[track_caller]
fn tool(directory: &TestDirectory, program: &str, arguments: &str) -> String {
    let mut command = Command::new(program);
    let output = command
        .args(["-v", "error"])
        .args(arguments.split(' '))
        .current_dir(directory.path(""))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn generate(directory: &TestDirectory, pattern: &str, rest: &str) {
    tool(directory, "ffmpeg", &format!("-f lavfi -i testsrc={pattern} {rest}"));
}

/// The numbers that ffprobe gives for one entry of a file.
fn probe(directory: &TestDirectory, file: &str, stream: &str, entry: &str) -> Vec<f64> {
    let text = tool(
        directory,
        "ffprobe",
        &format!("-select_streams {stream} -show_entries {entry} -of csv=p=0 {file}"),
    );
    text.split([',', '\n']).filter_map(|field| field.trim().parse().ok()).collect()
}

fn lines(stdout: &str) -> Vec<Value> {
    stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn frames(directory: &TestDirectory, file: &str) -> Vec<Frame> {
    let mut reader = Reader::open(&Source::File(directory.path(file))).unwrap();
    std::iter::from_fn(|| reader.read().unwrap()).flatten().collect()
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], by: f64) {
    let is_close =
        found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= by);
    assert!(is_close, "{found:?}\n{expected:?}");
}

fn mean_difference(a: impl Iterator<Item = u8>, b: &Picture) -> f64 {
    a.zip(b.pixels()).map(|(a, b)| f64::from(a.abs_diff(*b))).sum::<f64>() / b.pixels().len() as f64
}

#[test]
fn every_frame_comes_once_with_its_time_and_the_drawing_keeps_times_colours_and_sound() {
    if !has_ffmpeg() {
        return;
    }
    let directory = TestDirectory::new(1);
    generate(&directory, "s=96x64:r=30000/1001:d=1", "-f lavfi -i sine=d=1 -pix_fmt yuv420p steady.mp4");
    // Matroska's frames keep their own times, by default.
    generate(
        &directory,
        "s=96x64:r=25:d=1",
        "-f lavfi -i sine=d=1 -vf select=gt(n\\,2)*lt(mod(n\\,7)\\,4) -c:v ffv1 -c:a flac varying.mkv",
    );
    for (file, drawing) in [("steady.mp4", "out/steady.mp4"), ("varying.mkv", "out/varying.mp4")] {
        let found = lines(&directory.run(&format!("{DETECT} {file} --json --out out --conf 1"), 0).0);
        let times = probe(&directory, file, "v", "frame=best_effort_timestamp_time");
        assert_close(
            &found.iter().map(|line| line["time"].as_f64().unwrap()).collect::<Vec<_>>(),
            &times,
            1e-5,
        );
        assert!(found.iter().zip(0..).all(|(line, index)| line["frame"] == index && line["image"] == file));
        assert_close(&probe(&directory, drawing, "v", "frame=best_effort_timestamp_time"), &times, 1e-3);
        assert_close(&probe(&directory, drawing, "a", "stream=duration"), &[1.0], 0.05);
        let [before, after] = [file, drawing].map(|file| frames(&directory, file).pop().unwrap().picture);
        assert!(mean_difference(before.pixels().iter().copied(), &after) < 12.0);
    }
    assert_close(&probe(&directory, "out/steady.mp4", "v", "stream=duration"), &[1.001], 1e-4);
    assert_eq!(directory.path("out").read_dir().unwrap().count(), 2, "no temporary file is left");
}

#[test]
fn frames_are_upright_with_square_pixels_at_any_size() {
    if !has_ffmpeg() {
        return;
    }
    let directory = TestDirectory::new(1);
    generate(&directory, "s=65x49:r=5:d=0.2", "-c:v png plain.mov");
    generate(&directory, "s=64x48:r=5:d=0.4", "-vf setsar=3/2 wide.mp4");
    // A phone held upright stores this matrix in the track's header.
    let mut bytes = directory.read("plain.mov");
    let matrix = bytes.windows(4).position(|name| name == b"tkhd").unwrap() + 44;
    bytes[matrix..matrix + 20].copy_from_slice(&[0, 1 << 16, 0, -1 << 16, 0].map(i32::to_be_bytes).concat());
    fs::write(directory.path("phone.mov"), bytes).unwrap();

    let [plain, phone] = ["plain.mov", "phone.mov"].map(|file| frames(&directory, file).remove(0).picture);
    let clockwise = (0..65).flat_map(|y| (0..49).map(move |x| (y, 48 - x)));
    assert!(mean_difference(clockwise.flat_map(|(x, y)| plain.as_image().get_pixel(x, y).0), &phone) < 1.0);

    let found = lines(&directory.run(&format!("{DETECT} phone.mov wide.mp4 --json --out out"), 0).0);
    let sizes: Vec<_> = found.iter().map(|line| format!("{}x{}", line["width"], line["height"])).collect();
    assert_eq!(sizes, ["49x65", "96x48", "96x48"]);
    assert_close(
        &probe(&directory, "out/phone.mp4", "v", "stream=width,height,duration"),
        &[50.0, 66.0, 0.2],
        1e-3,
    );
}

/// Writes a video of one RGB colour, converted by `matrix` and tagged as `tag`.
fn generate_solid_video(directory: &TestDirectory, size: &str, matrix: &str, tag: &str, file: &str) {
    let filters =
        format!("format=rgb24,scale=out_color_matrix={matrix},format=yuv420p,setparams=colorspace={tag}");
    let input = format!("-f lavfi -i color=0x28c83c:s={size}:r=25:d=0.12,format=rgb24");
    tool(
        directory,
        "ffmpeg",
        &format!("-y {input} -vf {filters} -colorspace {tag} -c:v mpeg2video -q:v 1 {file}"),
    );
}

#[track_caller]
fn assert_solid_colour(source: &Source) {
    let mut reader = Reader::open(source).unwrap();
    let frame = std::iter::from_fn(|| reader.read().unwrap()).flatten().next().unwrap();
    let actual: Vec<_> = frame.picture.pixels()[..3].iter().copied().map(f64::from).collect();
    assert_close(&actual, &[40.0, 200.0, 60.0], 4.0);
}

#[test]
fn the_colour_matrix_follows_the_tag_or_else_the_resolution() {
    if !has_ffmpeg() {
        return;
    }
    let directory = TestDirectory::new(1);
    for (size, matrix, tag) in [
        ("720x576", "bt601", "unknown"),
        ("480x640", "bt601", "unknown"),
        ("640x480", "bt709", "bt709"),
        ("1280x720", "bt601", "smpte170m"),
        ("1280x544", "bt709", "unknown"),
        ("720x1280", "bt709", "unknown"),
    ] {
        generate_solid_video(&directory, size, matrix, tag, "solid.ts");
        assert_solid_colour(&Source::File(directory.path("solid.ts")));
    }

    let (listener, body) = (TcpListener::bind("127.0.0.1:0").unwrap(), directory.read("solid.ts"));
    let url = format!("http://{}/solid.ts", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(|client| send_body(client.unwrap(), &body)));
    assert_solid_colour(&Source::Stream(url));
}

fn send_body(mut client: TcpStream, body: &[u8]) {
    BufReader::new(&client).lines().find(|line| line.as_ref().unwrap().is_empty());
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
    client.write_all(&[head.as_bytes(), body].concat()).unwrap();
}

#[test]
fn a_video_that_is_cut_short_gives_its_frames_and_an_error() {
    if !has_ffmpeg() {
        return;
    }
    let directory = TestDirectory::new(1);
    for (file, options) in
        [("a.mp4", "-movflags +faststart"), ("b.mkv", "-c:v ffv1"), ("c.avi", "-c:v mjpeg"), ("d.mp4", "-y")]
    {
        generate(&directory, "s=96x64:r=25:d=4", &format!("{options} {file}"));
        let bytes = directory.read(file);
        fs::write(directory.path(file), &bytes[..bytes.len() * 3 / 4]).unwrap();
    }
    fs::write(directory.path("e.mp4"), "not a video").unwrap();
    let (stdout, stderr) =
        directory.run(&format!("{DETECT} e.mp4 d.mp4 a.mp4 b.mkv c.avi --json --out out"), 1);
    assert!(
        stderr.lines().filter(|line| line.starts_with("error") && line.contains("cut short")).count() == 5,
        "{stderr}"
    );
    for (file, drawing) in [("a.mp4", "out/a.mp4"), ("b.mkv", "out/b.mp4"), ("c.avi", "out/c.mp4")] {
        let count = lines(&stdout).iter().filter(|line| line["image"] == file).count();
        assert!((10..100).contains(&count) && count == frames(&directory, drawing).len(), "{file}: {count}");
    }
    assert!(!directory.path("out/e.mp4").exists());
}

#[cfg(unix)]
#[test]
fn names_are_never_options_or_protocols_and_no_video_is_replaced() {
    if !has_ffmpeg() {
        return;
    }
    let directory = TestDirectory::new(1);
    generate(&directory, "s=32x32:r=5:d=0.4", "-f lavfi -i sine=d=0.4 clip.mp4");
    let (original, names) = (directory.read("clip.mp4"), ["-y.mp4", "concat:corrupt|%03d's.mp4", "camera:7"]);
    for name in names {
        fs::write(directory.path(name), &original).unwrap();
    }
    let (stdout, stderr) = directory.run(&format!("{DETECT} --out . -- clip.mp4 {}", names.join(" ")), 0);
    assert!(stdout.matches("Drew 2 frames").count() == 4 && stderr.is_empty(), "{stdout}{stderr}");
    assert!(directory.read("clip.mp4") == original && directory.path("-y-2.mp4").exists());
}

#[test]
fn what_video_cannot_do_is_said() {
    let directory = TestDirectory::new(1);
    foveate_data::write_atomic(directory.path("films/a.mp4"), "").unwrap();
    directory.assert_fails(&format!("{DETECT} films"), 1, "a video is read only if it is named");
    directory.assert_fails(&format!("{DETECT} shapes --track"), 2, "needs a video");
    directory.assert_fails(&format!("{DETECT} films/a.mp4 --save-labels voc"), 2, "takes images");
    let output = directory
        .command(&format!("{DETECT} films/a.mp4"))
        .env("PATH", directory.path("films"))
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && stderr.contains("a.mp4: video needs the ffmpeg"), "{stderr}");
}

#[test]
fn a_drifting_object_keeps_its_track() {
    if !has_ffmpeg() {
        return;
    }
    let directory = TestDirectory::with_trained_model();
    fs::write(
        directory.path("still.png"),
        Shapes { images: 1, size: 64, seed: 0 }.picture(0).0.to_png().unwrap(),
    )
    .unwrap();
    tool(
        &directory,
        "ffmpeg",
        "-loop 1 -i still.png -vf scale=256:256,crop=236:236:n:n -frames:v 20 -c:v png drift.mov",
    );
    let detect = |flags: &str| {
        lines(&directory.run(&format!("detect drift.mov --model trained.safetensors --json {flags}"), 0).0)
    };
    let (plain, tracked) = (detect(""), detect("--track --out out"));
    let ids = |line: &Value| -> HashSet<_> {
        line["detections"].as_array().unwrap().iter().map(|found| found["track"].as_u64().unwrap()).collect()
    };
    assert!(tracked.len() == 20 && tracked.iter().all(|line| ids(line).contains(&1)), "{tracked:?}");
    for (plain, tracked) in plain.iter().zip(&tracked) {
        let (plain, tracked) = (plain["detections"].as_array().unwrap(), &tracked["detections"]);
        assert!(plain.iter().enumerate().all(|(index, found)| found["box"] == tracked[index]["box"]));
    }
}

#[cfg(unix)]
#[test]
fn ctrl_c_leaves_a_playable_video() {
    if !has_ffmpeg() {
        return;
    }
    let directory = TestDirectory::new(1);
    // Its lines overfill a pipe, so it cannot end before they are read.
    generate(&directory, "s=32x32:r=100:d=40", "-f lavfi -i sine=d=40:r=8000 -c:v mpeg4 long.mp4");
    let mut command = directory.command(&format!("{DETECT} long.mp4 --json --out out"));
    let mut child = std::os::unix::process::CommandExt::process_group(&mut command, 0)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut printed = BufReader::new(child.stdout.take().unwrap()).lines();
    printed.nth(9).unwrap().unwrap();
    // A terminal signals the whole group.
    let signal = Command::new("sh").args(["-c", &format!("kill -s INT -- -{}", child.id())]).status();
    let count = 10 + printed.count();
    assert!(signal.unwrap().success() && child.wait().unwrap().code() == Some(1) && count < 4000);
    assert_eq!(frames(&directory, "out/long.mp4").len(), count);
    assert_close(&probe(&directory, "out/long.mp4", "a", "stream=duration"), &[count as f64 / 100.0], 0.3);
}

#[test]
fn a_stream_is_read_to_its_newest_frame_and_its_password_is_not_shown() {
    if !has_ffmpeg() {
        return;
    }
    let directory = TestDirectory::new(1);
    generate(&directory, "s=64x48:r=25:d=4", "-c:v mjpeg -f mpjpeg camera.bin");
    let (listener, body) = (TcpListener::bind("127.0.0.1:0").unwrap(), directory.read("camera.bin"));
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || send_body(listener.accept().unwrap().0, &body));
    let call = format!("{DETECT} http://me:secret@{address}/live?key=secret --json --out out");
    let output = directory.command(&call).env_remove("http_proxy").output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success() && !format!("{stdout}{stderr}").contains("secret"), "{stderr}");
    let found = lines(&stdout);
    assert!(found.last().unwrap()["frame"] == 99 && found[0]["image"] == format!("http://{address}/live"));
    assert_eq!(found.len() < 100, stderr.contains(&format!("Dropped {} frame", 100 - found.len())));
    assert_eq!(frames(&directory, "out/stream.mp4").len(), found.len());
}
