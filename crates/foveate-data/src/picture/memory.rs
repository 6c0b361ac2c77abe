//! Checking that a decoder's buffers can be allocated, as a failed allocation aborts the process.

use std::sync::{Mutex, MutexGuard, PoisonError};

use image::ColorType;

use super::header::Header;

/// Smaller allocations are not checked.
const MIN_CHECKED_BYTES: u64 = 64 << 20;
/// Images that need more are decoded one at a time, so that two checks do not count on the same memory.
const MIN_EXCLUSIVE_BYTES: u64 = 512 << 20;

static LARGE_DECODE: Mutex<()> = Mutex::new(());

/// Hold this while decoding.
#[must_use]
pub(super) struct DecodePermit {
    _guard: Option<MutexGuard<'static, ()>>,
}

/// Fails unless `bytes_per_pixel` can be allocated for every pixel of the image with `header`.
pub(super) fn acquire_permit(header: Header, bytes_per_pixel: u64) -> Result<DecodePermit, String> {
    let (width, height) = header.stored_size;
    let byte_count = (u64::from(width) * u64::from(height)).saturating_mul(bytes_per_pixel);
    let guard = (byte_count > MIN_EXCLUSIVE_BYTES)
        .then(|| LARGE_DECODE.lock().unwrap_or_else(PoisonError::into_inner));
    if byte_count > MIN_CHECKED_BYTES && std::hint::black_box(allocate_zeroed(byte_count)).is_none() {
        return Err(format!(
            "the image is {width}x{height}: cannot allocate {} MiB to decode it",
            byte_count >> 20
        ));
    }
    Ok(DecodePermit { _guard: guard })
}

/// The bytes per pixel at the peak of decoding to `color` with `scratch_bytes` per pixel, then turning the image
/// upright and converting it to 8-bit RGB.
pub(super) fn estimate_peak(header: Header, color: ColorType, scratch_bytes: u64) -> u64 {
    let decoded_bytes = u64::from(color.bytes_per_pixel());
    let rotation_bytes = if header.is_transposed() { decoded_bytes } else { 0 };
    let conversion_bytes = match color {
        ColorType::Rgb8 => 0,
        ColorType::L8 | ColorType::Rgba8 => 3,
        // By way of 16-bit and 8-bit RGBA.
        _ => 12,
    };
    decoded_bytes + scratch_bytes.max(rotation_bytes).max(conversion_bytes)
}

/// `byte_count` zeros, or `None` if they cannot be allocated.
pub(super) fn allocate_zeroed(byte_count: u64) -> Option<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(byte_count.try_into().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use image::metadata::Orientation;

    use super::*;

    #[test]
    fn a_failed_allocation_is_an_error() {
        let header = Header { stored_size: (32_768, 32_768), orientation: Orientation::NoTransforms };
        // 2^60 bytes exceed every address space.
        let message = acquire_permit(header, 1 << 30).err().unwrap();
        assert_eq!(
            message,
            format!("the image is 32768x32768: cannot allocate {} MiB to decode it", 1_u64 << 40)
        );
    }
}
