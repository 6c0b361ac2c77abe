//! Where frames come from, and how ffmpeg is told.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use foveate_data::files;

use super::ffmpeg;
use crate::error::{Error, Result};

const EXTENSIONS: &[&str] = &[
    "3g2", "3gp", "asf", "avi", "dav", "dv", "flv", "h264", "h265", "hevc", "m2ts", "m4v", "mjpeg", "mjpg",
    "mkv", "mov", "mp4", "mpeg", "mpg", "mts", "mxf", "nut", "ogv", "ts", "vob", "webm", "wmv", "y4m",
];
const SCHEMES: &[&str] = &["http", "https", "rtmp", "rtmps", "rtp", "rtsp", "rtsps", "srt", "tcp", "udp"];
/// What those schemes are built on. Without `file`, a server cannot have a local file read.
const CARRIERS: &str = "crypto,httpproxy,tls";

/// A video file, a camera or a stream. It is displayed without a stream's password or query.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// A file, of which every frame is read. Its name is never taken for an option or a URL.
    File(PathBuf),
    /// A camera's number, from 0; or its device on Linux, or its name on macOS and Windows.
    Camera(String),
    /// A live stream's URL.
    Stream(String),
}

impl Source {
    /// The source that a command-line input stands for, unless it is an image, a directory or nothing.
    ///
    /// Whatever exists at the path wins over the forms `camera:N` and `SCHEME://…`.
    pub fn recognise(input: &Path) -> Option<Self> {
        if let Ok(metadata) = input.metadata() {
            let device = input.canonicalize().ok().and_then(|real| real.into_os_string().into_string().ok());
            return match device.filter(|device| device.starts_with("/dev/video")) {
                Some(device) => Some(Self::Camera(device)),
                None => (metadata.is_file() && is_video(input)).then(|| Self::File(input.to_owned())),
            };
        }
        let text = input.to_str()?;
        match text.strip_prefix("camera:") {
            Some(camera) => Some(Self::Camera(camera.into())),
            None => text
                .split_once("://")
                .filter(|(scheme, _)| SCHEMES.contains(scheme))
                .map(|_| Self::Stream(text.into())),
        }
    }

    /// Whether frames come at their own pace, and are dropped while the reader is busy.
    pub fn is_live(&self) -> bool {
        !matches!(self, Self::File(_))
    }

    /// A name for files made from it, without an extension.
    pub fn stem(&self) -> String {
        match self {
            Self::File(path) => files::safe_name(&files::stem(path)),
            Self::Camera(_) => "camera".into(),
            Self::Stream(_) => "stream".into(),
        }
    }

    /// An error that names the source.
    pub(super) fn error(&self, cause: impl fmt::Display) -> Error {
        Error::file(self.to_string(), cause)
    }

    /// Adds the source to the arguments of ffmpeg or ffprobe.
    pub(super) fn add_to(&self, command: &mut Command) -> Result<(), String> {
        match self {
            Self::File(path) => command.args(["-protocol_whitelist", "file", "-i"]).arg(ffmpeg::file(path)),
            Self::Camera(camera) => command.args(camera_arguments(camera, std::env::consts::OS)?),
            Self::Stream(url) => {
                command.arg("-protocol_whitelist").arg(format!("{},{CARRIERS}", SCHEMES.join(",")));
                if url.starts_with("rtsp") {
                    // UDP loses parts of large frames.
                    command.args(["-rtsp_flags", "prefer_tcp"]);
                }
                command.arg("-i").arg(url)
            }
        };
        Ok(())
    }

    /// Whether it is a file or a playlist on a web server, which would arrive far faster than it plays.
    pub(super) fn is_recording(&self) -> bool {
        let shown = self.to_string();
        let has = |extension| files::has_extension(Path::new(&shown), extension);
        let is_file = has_video_extension(Path::new(&shown)) && !has("mjpg") && !has("mjpeg");
        self.is_live() && shown.starts_with("http") && (is_file || has("m3u8") || has("mpd"))
    }

    /// Whether it is a stream that can be opened a second time. A TCP or SRT sender, or a camera that sends JPEGs
    /// over HTTP, may serve only one connection.
    pub(super) fn can_reconnect(&self) -> bool {
        let has_scheme =
            |url: &str| ["rtsp", "rtmp", "rtp", "udp"].iter().any(|scheme| url.starts_with(scheme));
        matches!(self, Self::Stream(url) if has_scheme(url) || self.is_recording())
    }

    /// Whether its frames may carry no times, as a web camera's JPEGs do. ffmpeg would take them as 25 a second.
    pub(super) fn lacks_times(&self) -> bool {
        matches!(self, Self::Stream(url) if url.starts_with("http")) && !self.is_recording()
    }

    /// A message of ffmpeg's, without the source's own name, which may hold a password or a misleading word.
    pub(super) fn strip_from(&self, message: &str) -> String {
        match self {
            Self::File(path) => {
                let name = ffmpeg::file(path).to_string_lossy().into_owned();
                message.replace(&format!("{name}: "), "").replace(&name, "the file")
            }
            Self::Camera(_) => message.into(),
            Self::Stream(url) => {
                let message = message.replace(&format!("{url}: "), "");
                message.split(' ').map(without_secrets).collect::<Vec<_>>().join(" ")
            }
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Camera(device) if device.starts_with('/') => f.write_str(device),
            Self::Camera(camera) => write!(f, "camera:{camera}"),
            Self::Stream(url) => f.write_str(&without_secrets(url)),
        }
    }
}

/// A URL without its user, password and query. Other text stays as it is.
fn without_secrets(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else { return text.into() };
    // People leave an `@` or a `?` in a password unescaped.
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let place = format!("{}{path}", authority.rsplit('@').next().unwrap_or_default());
    format!("{scheme}://{}", place.split('?').next().unwrap_or_default())
}

/// Whether the file's extension, in any case, is that of a video.
pub fn has_video_extension(path: &Path) -> bool {
    EXTENSIONS.iter().any(|extension| files::has_extension(path, extension))
}

/// By its extension, or else by the start of an MP4, Matroska or AVI file. ffmpeg is not asked, as it makes
/// a video of anything, text included.
fn is_video(path: &Path) -> bool {
    let has_signature = || {
        let mut start = [0; 12];
        let is_read = File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
        let is_mp4 = [b"ftypiso", b"ftypmp4", b"ftypqt "].iter().any(|mark| start[4..].starts_with(*mark));
        is_read && (is_mp4 || start.starts_with(b"\x1a\x45\xdf\xa3") || start.ends_with(b"AVI "))
    };
    has_video_extension(path) || !files::is_image(path) && has_signature()
}

fn camera_arguments(camera: &str, system: &str) -> Result<Vec<String>, String> {
    let number = camera.parse::<usize>().ok();
    let (options, device): (&[&str], _) = match (system, number) {
        // Its default of 29.97 frames a second is one that Apple's cameras refuse.
        ("macos", _) => (&["-f", "avfoundation", "-framerate", "30"], format!("{camera}:none")),
        ("windows", Some(number)) => (&["-f", "dshow"], format!("video={}", windows_camera(number)?)),
        ("windows", None) => (&["-f", "dshow"], format!("video={camera}")),
        (_, Some(number)) => (&["-f", "v4l2"], format!("/dev/video{number}")),
        (_, None) => (&["-f", "v4l2"], camera.into()),
    };
    Ok(options.iter().map(|&option| option.into()).chain(["-i".into(), device]).collect())
}

/// DirectShow opens cameras by name, and ffmpeg lists them as `"NAME" (video)`.
fn windows_camera(number: usize) -> Result<String, String> {
    let mut command = ffmpeg::command("ffmpeg");
    command.args(["-v", "info", "-list_devices", "true", "-f", "dshow", "-i", "dummy"]);
    let listing = ffmpeg::output(&mut command)?.stderr;
    let name = |line: &str| Some(line.strip_suffix("\" (video)")?.split_once('"')?.1.to_owned());
    let name = String::from_utf8_lossy(&listing).lines().filter_map(name).nth(number);
    name.ok_or_else(|| "ffmpeg lists no such camera".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cameras_and_streams_are_known_by_their_form() {
        let recognise = |text: &str| Source::recognise(Path::new(text));
        assert_eq!(recognise("camera:1"), Some(Source::Camera("1".into())));
        assert_eq!(recognise("rtsp://host/a"), Some(Source::Stream("rtsp://host/a".into())));
        assert_eq!(
            ["missing.mp4", "concat:a|b", "file:///a.mp4", "-i"].map(recognise),
            [None, None, None, None]
        );
    }

    #[test]
    fn each_system_has_its_own_way_to_a_camera() {
        let line = |camera, system| camera_arguments(camera, system).unwrap().join(" ");
        assert_eq!([line("2", "linux"), line("/dev/video2", "linux")], ["-f v4l2 -i /dev/video2"; 2]);
        assert_eq!(line("0", "macos"), "-f avfoundation -framerate 30 -i 0:none");
        assert_eq!(line("USB Camera", "windows"), "-f dshow -i video=USB Camera");
    }

    #[test]
    fn a_streams_secrets_are_never_shown() {
        let url = "rtsp://admin:p@ss?@host:554/live?token=7";
        let source = Source::Stream(url.into());
        assert_eq!(source.to_string(), "rtsp://host:554/live");
        assert_eq!(source.strip_from(&format!("{url}: refused")), "refused");
        assert_eq!(source.strip_from(&format!("cannot open {url}")), "cannot open rtsp://host:554/live");
    }
}
