//! Page-aligned buffers that only grow, so that a step after the first allocates nothing.

use foveate_engine::{Error, Result};
use memmap2::MmapMut;

/// Parts of a buffer start on cache lines, and have one to spare for whole-register accesses at their end.
const LINE: usize = 16;

/// Memory with unspecified, but initialised, contents.
#[derive(Debug, Default)]
pub struct Buffer(Option<MmapMut>);

impl Buffer {
    /// Room for `bytes`. Growing drops the contents and moves the buffer.
    pub fn reserve(&mut self, bytes: usize) -> Result<*mut u8> {
        match &mut self.0 {
            Some(map) if map.len() >= bytes => Ok(map.as_mut_ptr()),
            slot => {
                *slot = None;
                let map = MmapMut::map_anon(bytes.max(1).next_multiple_of(4096))
                    .map_err(|_| Error::OutOfMemory { device: "the CPU".into(), bytes })?;
                // MADV_HUGEPAGE reduces TLB misses. It is only a hint, so a refusal changes nothing.
                #[cfg(target_os = "linux")]
                let _ = map.advise(memmap2::Advice::HugePage);
                Ok(slot.insert(map).as_mut_ptr())
            }
        }
    }

    /// Separate parts with room for these numbers of `f32`s, valid until the next call.
    pub fn parts<const N: usize>(&mut self, counts: [usize; N]) -> [*mut f32; N] {
        let counts = counts.map(|count| count.next_multiple_of(LINE) + LINE);
        let bytes = 4 * counts.iter().sum::<usize>();
        // Tiles are small beside the arena, so failing to get them is treated like any failed allocation.
        let mut next = match self.reserve(bytes) {
            Ok(start) => start.cast::<f32>(),
            Err(_) => std::alloc::handle_alloc_error(std::alloc::Layout::new::<u8>()),
        };
        counts.map(|count| {
            let part = next;
            next = next.wrapping_add(count);
            part
        })
    }
}
