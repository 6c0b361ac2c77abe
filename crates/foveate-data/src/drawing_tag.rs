//! A comment that identifies an image file as a drawing of results, so that it is not taken for an input.

use std::fs::File;
use std::io::Read;
use std::path::Path;

const TAG: &[u8] = b"Foveate drawing";
/// The tag lies within this many bytes of the file's start.
const SEARCHED_BYTES: u64 = 128;
/// The signature and the `IHDR` chunk.
const PNG_HEADER_BYTES: usize = 33;
/// A `tEXt` chunk: its length, name, keyword, text and CRC.
const PNG_COMMENT: [&[u8]; 3] = [b"\0\0\0\x17tEXtComment\0", TAG, b"\x2d\x40\xe9\xb4"];
/// A `COM` segment: its marker, length and text.
const JPEG_COMMENT: [&[u8]; 2] = [b"\xff\xfe\0\x11", TAG];

/// Tags the output of `Picture::to_png` or `Picture::to_jpeg` as a drawing, which directory searches skip.
pub fn tag_drawing(mut file: Vec<u8>) -> Vec<u8> {
    let (offset, comment) = match file[..] {
        // JFIF requires its segment to come first.
        [0xff, 0xd8, 0xff, 0xe0, high, low, ..] => {
            (4 + usize::from(u16::from_be_bytes([high, low])), JPEG_COMMENT.concat())
        }
        [0x89, b'P', b'N', b'G', ..] => (PNG_HEADER_BYTES, PNG_COMMENT.concat()),
        _ => return file,
    };
    let offset = offset.min(file.len());
    file.splice(offset..offset, comment);
    file
}

/// Whether the file at `path` was tagged by [`tag_drawing`].
pub(crate) fn is_drawing(path: &Path) -> bool {
    let mut start = Vec::with_capacity(SEARCHED_BYTES as usize);
    File::open(path).and_then(|file| file.take(SEARCHED_BYTES).read_to_end(&mut start)).is_ok()
        && memchr::memmem::find(&start, TAG).is_some()
}
