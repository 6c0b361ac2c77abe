//! A device's allocations. Each grows to the largest size requested.

use std::collections::HashMap;

use foveate_engine::{Error, Result};

use crate::driver::{Buffer, Stream};
use crate::plan::{Space, Span};

pub struct Memory {
    /// The GPU's name.
    device: String,
    buffers: HashMap<Space, Buffer>,
    /// Changes whenever an allocation is freed, which spoils the graphs that were captured on it.
    pub generation: u64,
}

impl Memory {
    pub fn new(device: &str) -> Self {
        Self { device: device.into(), buffers: HashMap::new(), generation: 0 }
    }

    /// Makes a space at least this large. If it has to grow, it waits for `stream` and loses its contents.
    pub fn reserve(&mut self, space: Space, bytes: usize, stream: &Stream) -> Result<()> {
        if self.buffers.get(&space).is_some_and(|buffer| buffer.bytes >= bytes) {
            return Ok(());
        }
        stream.wait()?;
        if self.buffers.remove(&space).is_some() {
            self.generation += 1;
        }
        let buffer = Buffer::new(bytes.max(1), matches!(space, Space::HostInputs | Space::HostOutputs))?;
        let buffer = buffer.ok_or_else(|| Error::OutOfMemory { device: self.device.clone(), bytes })?;
        self.buffers.insert(space, buffer);
        Ok(())
    }

    /// # Panics
    /// If the span was not reserved: the GPU is never given an address outside our allocations.
    pub fn address(&self, span: Span) -> u64 {
        let buffer = &self.buffers[&span.space];
        assert!(span.end() <= buffer.bytes, "{span:?} lies outside its allocation");
        buffer.address + span.start as u64
    }

    /// Replaces the start of a space, once `stream` is done with it.
    pub fn upload(&mut self, space: Space, values: &[u8], stream: &Stream) -> Result<()> {
        self.reserve(space, values.len(), stream)?;
        let to = self.address(Span { space, start: 0, bytes: values.len() });
        // SAFETY: `address` checked the target, and `values` is borrowed until the copy is done.
        unsafe { stream.copy(values.as_ptr() as u64, to, values.len()) }.and_then(|()| stream.wait())
    }

    /// The start of a space, once `stream` is done with it.
    pub fn download(&self, space: Space, count: usize, stream: &Stream) -> Result<Vec<f32>> {
        let mut values = vec![0.0; count];
        if count > 0 {
            let from = self.address(Span { space, start: 0, bytes: count * 4 });
            // SAFETY: `address` checked the source, and `values` is not touched until the copy is done.
            unsafe { stream.copy(from, values.as_mut_ptr() as u64, count * 4) }?;
        }
        stream.wait().map(|()| values)
    }

    pub fn copy(&self, from: Span, to: Span, stream: &Stream) -> Result<()> {
        assert_eq!(from.bytes, to.bytes);
        // SAFETY: `address` checks both, and memory is freed only after waiting.
        unsafe { stream.copy(self.address(from), self.address(to), from.bytes) }
    }
}
