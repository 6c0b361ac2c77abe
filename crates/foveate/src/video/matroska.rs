//! Raw frames in Matroska (RFC 9559): the least container that takes each frame's own time to ffmpeg.

const HEADER: u32 = 0x1a45_dfa3;
const DOCUMENT_TYPE: u32 = 0x4282;
/// A segment of unknown length.
const OPEN_SEGMENT: &[u8] = b"\x18\x53\x80\x67\xff";
const INFO: u32 = 0x1549_a966;
const NANOSECONDS_A_TICK: u32 = 0x2a_d7b1;
const TRACKS: u32 = 0x1654_ae6b;
const TRACK: u32 = 0xae;
const TRACK_NUMBER: u32 = 0xd7;
const TRACK_TYPE: u32 = 0x83;
const CODEC: u32 = 0x86;
const DEFAULT_DURATION_NANOSECONDS: u32 = 0x23_e383;
const VIDEO: u32 = 0xe0;
const WIDTH: u32 = 0xb0;
const HEIGHT: u32 = 0xba;
const PIXEL_FORMAT: u32 = 0x2e_b524;
const CLUSTER: u32 = 0x1f43_b675;
const TIME: u32 = 0xe7;
const BLOCK_GROUP: u32 = 0xa0;
const DURATION: u32 = 0x9b;
const BLOCK: u32 = 0xa1;
/// Track 1, at the cluster's own time, with no flags.
const BLOCK_START: [u8; 4] = [0x81, 0, 0, 0];

/// The start of a stream of RGB frames of this size, which usually last `duration` microseconds.
pub(super) fn header([width, height]: [u32; 2], duration: u64) -> Vec<u8> {
    let video =
        [number(WIDTH, width.into()), number(HEIGHT, height.into()), element(PIXEL_FORMAT, b"RGB\x18")];
    let track = [
        number(TRACK_NUMBER, 1),
        number(TRACK_TYPE, 1),
        element(CODEC, b"V_UNCOMPRESSED"),
        number(DEFAULT_DURATION_NANOSECONDS, duration.saturating_mul(1000)),
        element(VIDEO, &video.concat()),
    ];
    [
        element(HEADER, &element(DOCUMENT_TYPE, b"matroska")),
        OPEN_SEGMENT.into(),
        element(INFO, &number(NANOSECONDS_A_TICK, 1000)),
        element(TRACKS, &element(TRACK, &track.concat())),
    ]
    .concat()
}

/// What goes before a frame's `bytes` of pixels. Its time and duration are in microseconds.
pub(super) fn before_frame(time: u64, duration: u64, bytes: usize) -> Vec<u8> {
    let around = |id, start: Vec<u8>| [opening(id, start.len() + bytes), start].concat();
    let group = [number(DURATION, duration), around(BLOCK, BLOCK_START.into())].concat();
    around(CLUSTER, [number(TIME, time), around(BLOCK_GROUP, group)].concat())
}

/// An element's identifier, and its length in the form of eight bytes.
fn opening(id: u32, length: usize) -> Vec<u8> {
    let id = id.to_be_bytes().into_iter().skip_while(|&byte| byte == 0);
    id.chain(((1 << 56) | length as u64).to_be_bytes()).collect()
}

fn element(id: u32, body: &[u8]) -> Vec<u8> {
    [&opening(id, body.len())[..], body].concat()
}

fn number(id: u32, value: u64) -> Vec<u8> {
    element(id, &value.to_be_bytes())
}
