//! The bounding box of a mask in COCO's run-length encoding.

use serde::Deserialize;
use serde_json::Value;

use crate::boxes::BoundingBox;
use crate::json;

/// Runs of background and foreground pixels in turn, in column-major order.
#[derive(Deserialize)]
pub(super) struct RunLengthMask {
    /// Height, then width.
    size: [Value; 2],
    /// An array of run lengths, or their compressed string.
    counts: Value,
}

impl RunLengthMask {
    pub fn compute_bounds(&self) -> Result<BoundingBox<f64>, String> {
        let counts = match &self.counts {
            Value::String(compressed) => decompress_counts(compressed),
            Value::Array(counts) => counts.iter().map(parse_count).collect(),
            _ => None,
        };
        let counts = counts.ok_or("segmentation.counts is not a valid run-length encoding")?;
        let [height, width] = [json::side(&self.size[0])?, json::side(&self.size[1])?].map(u64::from);
        let total = counts.iter().fold(0_u64, |total, &count| total.saturating_add(count));
        if total > height * width {
            return Err(format!(
                "segmentation.counts covers {total} pixels, but its size is {width}x{height}"
            ));
        }
        let (mut start, mut corners) = (0, Vec::new());
        for (index, count) in counts.into_iter().enumerate() {
            if index % 2 == 1 && count > 0 {
                let last = start + count - 1;
                let (left, right) = (start / height, last / height);
                // A run that continues in the next column touches both the bottom and the top row.
                let (top, bottom) =
                    if left == right { (start % height, last % height) } else { (0, height - 1) };
                corners.extend([(left as f64, top as f64), ((right + 1) as f64, (bottom + 1) as f64)]);
            }
            start += count;
        }
        // An empty mask gives an empty box, which is reported as one.
        Ok(BoundingBox::around(corners).unwrap_or_default())
    }
}

fn parse_count(value: &Value) -> Option<u64> {
    json::number(value).ok().filter(|count| *count >= 0.0 && count.fract() == 0.0).map(|count| count as u64)
}

/// Each count is a signed little-endian varint with 5 data bits per character, offset by `'0'`. From the
/// fourth on, it is the difference from the count two before it.
fn decompress_counts(compressed: &str) -> Option<Vec<u64>> {
    const CONTINUATION_BIT: u8 = 0x20;
    const SIGN_BIT: u8 = 0x10;
    let (mut counts, mut value, mut shift) = (Vec::<u64>::new(), 0_i64, 0);
    for byte in compressed.bytes() {
        let bits = byte.checked_sub(b'0').filter(|&bits| bits < 64 && shift < 55)?;
        value |= i64::from(bits & 0x1f) << shift;
        shift += 5;
        if bits & CONTINUATION_BIT == 0 {
            if bits & SIGN_BIT != 0 {
                value -= 1 << shift;
            }
            let base = if counts.len() > 2 { counts[counts.len() - 2] } else { 0 };
            counts.push(base.checked_add_signed(value)?);
            (value, shift) = (0, 0);
        }
    }
    (shift == 0).then_some(counts)
}
