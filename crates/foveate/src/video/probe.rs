//! What a video file says of itself, through ffprobe.

use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use super::source::Source;
use super::{ffmpeg, process};

const ENTRIES: &str = "format=format_name,duration:stream=codec_type,codec_name,nb_frames,time_base,width,height,color_space:\
     stream_disposition=attached_pic";
/// A stream that does not answer in this time is opened without its facts.
const STREAM_TIMEOUT: Duration = Duration::from_secs(10);

/// Of a live source, at most the colour matrix is known.
#[derive(Debug, Clone, Default)]
pub(super) struct Facts {
    /// The length of the file.
    pub seconds: Option<f64>,
    /// The length of an AVI file's frames by its header. Other readers tell of a missing end themselves.
    pub promised_seconds: Option<f64>,
    /// The codec of the first sound track.
    pub sound: Option<String>,
    /// Whether the video is HD and states no colour matrix. Players then take BT.709, and ffmpeg BT.601.
    pub is_untagged_hd: bool,
}

impl Facts {
    pub fn of(source: &Source) -> Result<Self, String> {
        if source.is_live() {
            let is_untagged_hd = probe_stream(source)
                .is_some_and(|json| find_stream(&json, "video").is_some_and(is_untagged_hd));
            return Ok(Self { is_untagged_hd, ..Self::default() });
        }
        let json = process::run(&mut create_command(source)?, source)?
            .map_err(|cause| format!("not a video, or one that is cut short (ffprobe: {cause})"))?;
        let json: Value =
            serde_json::from_slice(&json).map_err(|cause| format!("ffprobe's answer: {cause}"))?;

        let video = find_stream(&json, "video").ok_or("the file holds no video")?;
        let number = |value: &Value| value.as_str()?.parse::<f64>().ok();
        let promised = || Some(number(&video["nb_frames"])? * ratio(video["time_base"].as_str()?)?);
        Ok(Self {
            seconds: number(&json["format"]["duration"]),
            promised_seconds: promised().filter(|_| json["format"]["format_name"] == "avi"),
            sound: find_stream(&json, "audio")
                .and_then(|sound| sound["codec_name"].as_str())
                .map(String::from),
            is_untagged_hd: is_untagged_hd(video),
        })
    }
}

fn create_command(source: &Source) -> Result<Command, String> {
    let mut command = ffmpeg::command("ffprobe");
    source.add_to(command.args(["-of", "json", "-show_entries", ENTRIES]))?;
    Ok(command)
}

/// A failure is not reported here, since the decoder then meets it too.
fn probe_stream(source: &Source) -> Option<Value> {
    if !source.can_reconnect() {
        return None;
    }
    let process = process::Process::start(&mut create_command(source).ok()?, None).ok()?;
    serde_json::from_str(&process.read_stdout(STREAM_TIMEOUT)?).ok()
}

/// The first stream of this `codec_type` that is not cover art.
fn find_stream<'a>(json: &'a Value, codec_type: &str) -> Option<&'a Value> {
    let is_match =
        |stream: &&Value| stream["codec_type"] == codec_type && stream["disposition"]["attached_pic"] != 1;
    json["streams"].as_array()?.iter().find(is_match)
}

/// HD is any size beyond PAL's 576 lines, or at least 1280 px long, in either orientation.
fn is_untagged_hd(video: &Value) -> bool {
    let [width, height] = ["width", "height"].map(|side| video[side].as_u64().unwrap_or(0));
    let is_untagged =
        video["color_space"].as_str().is_none_or(|name| ["unknown", "reserved"].contains(&name));
    is_untagged && (width.max(height) >= 1280 || width.min(height) > 576)
}

fn ratio(text: &str) -> Option<f64> {
    let (above, below) = text.split_once('/')?;
    Some(above.parse::<f64>().ok()? / below.parse::<f64>().ok()?)
}
