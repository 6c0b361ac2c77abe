//! Dense kernels, rearranged into the panels that the matrix product reads.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use foveate_engine::DType;
use foveate_engine::program::{Filter, Location, TensorId};
use half::bf16;

use super::bytes;
use super::context::Context;
use super::panels::Packed;
use super::patch::Patches;
use super::tiling::chunks;
use crate::kernels::product::Scaling;
use crate::kernels::rows::{Block, Raw, Tile, Tiles};
use crate::kernels::transform::{Stage, Transform};
use crate::memory::Buffer;

/// Packed kernels. Inference keeps them; training packs each just before its use, while it is in the cache.
#[derive(Default)]
pub(super) struct Packs {
    /// Devices with the same weights share these.
    cached: Arc<Mutex<HashMap<CacheKey, Arc<OnceLock<CachedPack>>>>>,
    transient: Buffer,
}

/// The offsets in the weights of a kernel and of its quantization scales, and the rows and type of its packed form.
type CacheKey = (usize, Option<usize>, usize, DType);

struct CachedPack {
    packed: Packed,
    _memory: Buffer,
}

// SAFETY: it points into its own memory, which nothing writes once it is made.
unsafe impl Send for CachedPack {}
// SAFETY: likewise.
unsafe impl Sync for CachedPack {}

impl Packs {
    pub fn clear(&mut self) {
        self.cached = Arc::default();
    }

    pub fn shared(&self) -> Self {
        Self { cached: self.cached.clone(), transient: Buffer::default() }
    }

    /// The kernel with a row per tap and input channel, and a column per output channel.
    pub fn forward(&mut self, cx: &Context, filter: Filter, rows: usize, columns: usize) -> Packed {
        if cx.is_inference() {
            return self.cached(cx, filter, rows, columns);
        }
        let packed = Packed::new(cx, &mut self.transient, cx.operands(), rows, columns);
        Self::transpose(cx, &packed, cx.floats(filter.weight), rows);
        packed
    }

    /// The same, valid until the weights change.
    pub fn cached(&mut self, cx: &Context, filter: Filter, rows: usize, columns: usize) -> Packed {
        let weights = cx.floats(filter.weight);
        let operands = filter.bytes.map_or(cx.operands(), |_| DType::U8);
        self.get_or_pack(cx, filter, operands, [rows, columns], |packed, _| match filter.bytes {
            // SAFETY: it was made for this kernel, in int8.
            Some(grid) => unsafe { bytes::pack(cx, packed, weights, rows, grid) },
            None => Self::transpose(cx, packed, weights, rows),
        })
    }

    /// The same for floats, with each row times its factor, valid until the next kernel is packed.
    ///
    /// # Safety
    /// There must be a factor for each row.
    pub unsafe fn scaled(
        &mut self,
        cx: &Context,
        filter: Filter,
        factors: *const f32,
        size: [usize; 2],
    ) -> Packed {
        let [rows, columns] = size;
        let plain = self.get_or_pack(cx, filter, DType::F32, size, |plain, _| {
            Self::transpose(cx, plain, cx.floats(filter.weight), rows);
        });
        let packed = Packed::new(cx, &mut self.transient, cx.operands(), rows, columns);
        // SAFETY: both have the same panels, of which each is filled by one task.
        unsafe {
            packed.fill(cx, |columns, to, _| {
                let from = plain.panel(columns.start / to.step);
                (cx.kernels.scale)(&Scaling { from, to, factors, rows, as_bf16: cx.is_bf16() });
            });
        }
        packed
    }

    /// A 3x3 kernel transformed for Winograd tiles of this side, with a row per cell and input channel.
    pub fn transformed(
        &mut self,
        cx: &Context,
        filter: Filter,
        tile: usize,
        channels: usize,
        filters: usize,
    ) -> Packed {
        let size = [(tile + 2) * (tile + 2) * channels, filters];
        self.get_or_pack(cx, filter, DType::F32, size, |packed, spare| {
            let plain = Packed::new(cx, spare, DType::F32, 9 * channels, filters);
            Self::transpose(cx, &plain, cx.floats(filter.weight), 9 * channels);
            Self::transform(cx, &plain, packed, tile);
        })
    }

    fn transform(cx: &Context, plain: &Packed, packed: &Packed, tile: usize) {
        let channels = plain.depth / 9;
        let transform = |columns: Range<usize>, panel: Tile, _: &mut Buffer| {
            // A cell's rows follow each other, so all its input channels are transformed as one vector.
            let (from, size) = (plain.panel(columns.start / panel.step), channels * panel.step);
            let cells = &std::array::from_fn::<_, 9, _>(|cell| from.at(cell * channels, 0).data.cast_const());
            let (stage, out_steps) = (Stage::Kernel, [(tile + 2) * size, size]);
            // SAFETY: both kernels have this panel, with a block of `size` words per cell.
            unsafe {
                (cx.kernels.transform)(&Transform {
                    stage,
                    tile,
                    cells,
                    channels: size,
                    out: panel.data,
                    out_steps,
                })
            };
        };
        // SAFETY: `transform` writes only its panel.
        unsafe { packed.fill(cx, transform) };
    }

    /// A kept kernel of these rows and columns. The first to ask for it has `fill` make it, with spare memory.
    fn get_or_pack(
        &mut self,
        cx: &Context,
        filter: Filter,
        operands: DType,
        [rows, columns]: [usize; 2],
        fill: impl FnOnce(&Packed, &mut Buffer),
    ) -> Packed {
        let offset_of = |tensor: TensorId| match cx.program[tensor].location {
            Location::Weights(offset) => offset,
            location => unreachable!("a parameter lies at {location:?}"),
        };
        let key = (offset_of(filter.weight), filter.bytes.map(|grid| offset_of(grid.scale)), rows, operands);
        let slot = self.cached.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone();
        let make = || {
            let mut memory = Buffer::default();
            let packed = Packed::new(cx, &mut memory, operands, rows, columns);
            fill(&packed, &mut self.transient);
            CachedPack { packed, _memory: memory }
        };
        slot.get_or_init(make).packed
    }

    fn transpose(cx: &Context, packed: &Packed, weights: *mut f32, rows: usize) {
        let transpose = |filters: Range<usize>, panel: Tile, scratch: &mut Buffer| {
            let mut from = Tile { data: weights, step: rows }.at(filters.start, 0);
            // SAFETY: the filters exist, and the scratch tile and the panel were sized for them.
            unsafe {
                if packed.operands == DType::Bf16 {
                    let step = cx.padded(rows) / 2;
                    from = Tile { data: scratch.parts([filters.len() * step])[0], step };
                    let block = Block::rows(filters.start, filters.len(), rows);
                    (cx.kernels.load)(
                        &Raw::f32(weights).into(),
                        block,
                        &Tiles { halves: from, ..Tiles::NONE },
                    );
                }
                for words in chunks(0..packed.depth, 16) {
                    for column in 0..filters.len() {
                        for word in words.clone() {
                            panel
                                .at(word, column)
                                .data
                                .copy_from_nonoverlapping(from.at(column, word).data, 1);
                        }
                    }
                }
                for word in (0..packed.depth).take_while(|_| filters.len() < panel.step) {
                    panel.at(word, filters.len()).data.write_bytes(0, panel.step - filters.len());
                }
            }
        };
        // SAFETY: `transpose` writes only its panel.
        unsafe { packed.fill(cx, transpose) };
    }

    /// The kernel with a row per tap of `dy`'s patches and output channel, and a column per input channel.
    pub fn backward(&mut self, cx: &Context, filter: Filter, dy: &Patches, channels: usize) -> Packed {
        let (weights, size, filters) = (cx.floats(filter.weight), filter.window.size, dy.x.shape.c);
        let packed = Packed::new(cx, &mut self.transient, cx.operands(), dy.columns(), channels);
        let (taps, step) = (dy.down.taps * dy.across.taps, size * size * channels);
        let copy = |columns: Range<usize>, panel: Tile, _: &mut Buffer| {
            for tap in 0..taps {
                let cell =
                    dy.down.weight(tap / dy.across.taps) * size + dy.across.weight(tap % dy.across.taps);
                let (mut start, mut row, mut rows) =
                    (cell * channels + columns.start, tap * filters, filters);
                // SAFETY: the weights exist, and the panel has a row for each tap and filter.
                unsafe {
                    if cx.is_bf16() && row % 2 == 1 {
                        // This row completes the pair that the tap before left open.
                        for column in 0..columns.len() {
                            let pair = panel.at(row / 2, column).data.cast::<bf16>();
                            pair.add(1).write(bf16::from_f32(weights.add(start + column).read()));
                        }
                        (start, row, rows) = (start + step, row + 1, rows - 1);
                    }
                    let to = match cx.is_bf16() {
                        true => Tiles { pairs: panel.at(row / 2, 0), ..Tiles::NONE },
                        false => panel.at(row, 0).into(),
                    };
                    let block = Block { start, step, rows, channel: 0, width: columns.len() };
                    (cx.kernels.load)(&Raw::f32(weights).into(), block, &to);
                }
            }
        };
        // SAFETY: `copy` writes only its panel.
        unsafe { packed.fill(cx, copy) };
        packed
    }
}
