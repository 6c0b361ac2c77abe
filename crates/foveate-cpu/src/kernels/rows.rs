//! Moving rows between tensors and a thread's tiles, through a prologue or an epilogue. All fused element-wise work
//! happens here, so the kernels that compute see only plain tiles in the cache.

use std::ptr::{null, null_mut};

use foveate_engine::{Act, DType};
use half::bf16;

use super::activation::{activate, each, mask};
use super::cursor::{Cursor, opaque};
use crate::simd::Simd;

/// The values of a tensor, or none if `data` is null.
#[derive(Debug, Clone, Copy)]
pub struct Raw {
    pub data: *mut u8,
    pub dtype: DType,
}

impl Raw {
    pub const NONE: Self = Self { data: null_mut(), dtype: DType::F32 };

    pub fn f32(data: *const f32) -> Self {
        Self { data: data.cast_mut().cast(), dtype: DType::F32 }
    }
}

/// A prologue with its addresses. Absent terms are null; without `values` it reads zeros.
#[derive(Debug, Clone, Copy)]
pub struct Reader {
    pub values: Raw,
    pub scale: *const f32,
    pub blend: Raw,
    pub blend_scale: *const f32,
    pub shift: *const f32,
    pub act: Act,
}

impl From<Raw> for Reader {
    fn from(values: Raw) -> Self {
        Self {
            values,
            scale: null(),
            blend: Raw::NONE,
            blend_scale: null(),
            shift: null(),
            act: Act::Identity,
        }
    }
}

impl Reader {
    /// Its factors, if they are all that it applies.
    pub fn gate(&self) -> Option<*const f32> {
        let is_alone = self.shift.is_null() && self.blend.data.is_null() && self.act == Act::Identity;
        (is_alone && !self.scale.is_null()).then_some(self.scale)
    }
}

/// An epilogue with its addresses. Absent stages are null.
#[derive(Debug, Clone, Copy)]
pub struct Writer {
    pub scale: f32,
    pub bias: *const f32,
    pub act: Act,
    /// See [`Finish::is_approximate`](super::Finish::is_approximate).
    pub is_approximate: bool,
    pub add: Raw,
    pub add_scale: *const f32,
    pub then: Act,
    pub mask: Reader,
    /// Running sums of the values and of their products, per channel, each padded to whole registers.
    pub sums: [*mut f32; 2],
    /// Running maxima, likewise.
    pub maxima: *mut f32,
    pub with: Raw,
    pub values: Raw,
}

impl From<Raw> for Writer {
    fn from(values: Raw) -> Self {
        let (act, none) = (Act::Identity, Raw::NONE);
        let (mask, sums) = (none.into(), [null_mut(); 2]);
        Self {
            scale: 1.0,
            bias: null(),
            act,
            is_approximate: false,
            add: none,
            add_scale: null(),
            then: act,
            mask,
            sums,
            maxima: null_mut(),
            with: none,
            values,
        }
    }
}

/// Some rows of a tensor: `width` values from element `start + row * step`, the first of them in `channel`.
#[derive(Debug, Clone, Copy)]
pub struct Block {
    pub start: usize,
    pub step: usize,
    pub rows: usize,
    pub channel: usize,
    pub width: usize,
}

impl Block {
    /// Whole, adjacent rows.
    pub fn rows(first: usize, rows: usize, channels: usize) -> Self {
        Self { start: first * channels, step: channels, rows, channel: 0, width: channels }
    }

    #[inline(always)]
    fn position(self, row: usize, column: usize, count: usize) -> Position {
        let (row, column, step) = (opaque(row), opaque(column), self.step);
        let (start, channel) = (self.start + row * step + column, self.channel + column);
        Position { start, step, channel, row, column, count, ahead: (12 * step).max(2048) }
    }

    /// Of those, some columns.
    pub fn columns(self, columns: std::ops::Range<usize>) -> Self {
        Self { start: self.start + columns.start, channel: columns.start, width: columns.len(), ..self }
    }
}

/// Rows in scratch memory, `step` four-byte words apart. They are read and written in whole registers.
#[derive(Debug, Clone, Copy)]
pub struct Tile {
    pub data: *mut f32,
    pub step: usize,
}

impl Tile {
    pub const NONE: Self = Self { data: null_mut(), step: 0 };

    /// The part from this row and word on.
    pub fn at(self, row: usize, word: usize) -> Self {
        Self { data: self.data.wrapping_add(row * self.step + word), ..self }
    }
}

/// The forms that loaded rows can take. Each that is not null is written.
#[derive(Debug, Clone, Copy)]
pub struct Tiles {
    pub floats: Tile,
    /// As `bf16`, so that a word holds two neighbouring columns.
    pub halves: Tile,
    /// As `bf16`, with a word holding one column of two neighbouring rows. An odd last row is paired with zero.
    pub pairs: Tile,
    /// As bytes, so that a word holds four neighbouring columns.
    pub codes: Tile,
    /// For each column, in whole registers, the factor and then the term that make its code.
    pub coding: [*const f32; 2],
}

impl Tiles {
    pub const NONE: Self = Self {
        floats: Tile::NONE,
        halves: Tile::NONE,
        pairs: Tile::NONE,
        codes: Tile::NONE,
        coding: [null(); 2],
    };
}

impl From<Tile> for Tiles {
    fn from(floats: Tile) -> Self {
        Self { floats, ..Self::NONE }
    }
}

/// One register's worth of columns in a few rows.
#[derive(Clone, Copy)]
struct Position {
    /// In the tensor.
    start: usize,
    step: usize,
    channel: usize,
    /// In the tile.
    row: usize,
    column: usize,
    count: usize,
    /// How many elements on to prefetch.
    ahead: usize,
}

impl Position {
    #[inline(always)]
    fn in_tensor<T>(self, raw: Raw) -> Cursor<T> {
        Cursor::new(raw.data, self.start, self.step)
    }

    #[inline(always)]
    fn in_tile(self, tile: Tile) -> Cursor<f32> {
        Cursor::new(tile.data, self.row * tile.step + self.column, tile.step)
    }
}

#[inline(always)]
unsafe fn fetch<S: Simd, const BF16: bool, const R: usize>(s: S, raw: Raw, at: Position) -> [S::V; R] {
    let mut x = [s.zero(); R];
    // SAFETY: the position lies in the caller's block.
    unsafe {
        if BF16 && raw.dtype == DType::Bf16 {
            let mut rows = at.in_tensor::<bf16>(raw);
            each!(i in x = s.load_bf16(prefetched(s, rows.next(), at), at.count));
        } else if raw.dtype == DType::U8 {
            let mut rows = at.in_tensor(raw);
            each!(i in x = s.load_u8(rows.next(), at.count));
        } else {
            let mut rows = at.in_tensor::<f32>(raw);
            each!(i in x = s.load_some(prefetched(s, rows.next(), at), at.count));
        }
    }
    x
}

#[inline(always)]
fn prefetched<S: Simd, T>(s: S, row: *mut T, at: Position) -> *mut T {
    s.prefetch(row.wrapping_add(at.ahead).cast());
    row
}

/// What a prologue makes of its tensor's values `x`, before its activation.
#[inline(always)]
unsafe fn linear<S: Simd, const BF16: bool, const R: usize>(
    s: S,
    reader: &Reader,
    at: Position,
    mut x: [S::V; R],
) -> [S::V; R] {
    // SAFETY: the position lies in the caller's block, and each vector has a value per channel.
    unsafe {
        if !reader.scale.is_null() {
            let scale = s.load_some(reader.scale.add(at.channel), at.count);
            let shift = if reader.shift.is_null() {
                s.zero()
            } else {
                s.load_some(reader.shift.add(at.channel), at.count)
            };
            each!(i in x = s.fma(x[i], scale, shift));
            if !reader.blend.data.is_null() {
                let other = fetch::<S, BF16, R>(s, reader.blend, at);
                let scale = s.load_some(reader.blend_scale.add(at.channel), at.count);
                each!(i in x = s.fma(other[i], scale, x[i]));
            }
        }
        x
    }
}

/// Runs `$kernel` on each register of a block, in groups of rows, with whole registers as a constant case.
macro_rules! sweep {
    ($kernel:ident($s:ident, $block:ident, $($argument:ident),*)) => {{
        let mut row = 0;
        sweep!(@rows row, 6, $kernel($s, $block, $($argument),*));
        sweep!(@rows row, 2, $kernel($s, $block, $($argument),*));
        sweep!(@rows row, 1, $kernel($s, $block, $($argument),*));
    }};
    (@rows $row:ident, $group:literal, $kernel:ident($s:ident, $block:ident, $($argument:ident),*)) => {
        while $block.rows - $row >= $group {
            let mut column = 0;
            while column + S::LANES <= $block.width {
                $kernel::<S, BF16, $group>($s, $block.position($row, column, S::LANES), $($argument),*);
                column += S::LANES;
            }
            if column < $block.width {
                $kernel::<S, BF16, $group>($s, $block.position($row, column, $block.width - column), $($argument),*);
            }
            $row += $group;
        }
    };
}

#[inline(always)]
pub unsafe fn load<S: Simd, const BF16: bool>(s: S, reader: &Reader, block: Block, to: &Tiles) {
    // SAFETY: the caller vouches for the block and the tiles.
    unsafe { sweep!(load_register(s, block, reader, to)) }
}

#[inline(always)]
unsafe fn load_register<S: Simd, const BF16: bool, const R: usize>(
    s: S,
    at: Position,
    reader: &Reader,
    to: &Tiles,
) {
    // SAFETY: the position lies in the block, and tiles have room for whole registers.
    unsafe {
        let x = if reader.values.data.is_null() {
            [s.zero(); R]
        } else {
            fetch::<S, BF16, R>(s, reader.values, at)
        };
        let mut x = linear::<S, BF16, R>(s, reader, at, x);
        activate(s, reader.act, false, &mut x);
        if !to.floats.data.is_null() {
            let mut rows = at.in_tile(to.floats);
            for &x in &x {
                s.store(rows.next(), x);
            }
        }
        if BF16 && !to.halves.data.is_null() {
            let step = 2 * to.halves.step;
            let mut rows = Cursor::new(to.halves.data, at.row * step + at.column, step);
            for &x in &x {
                s.store_bf16(rows.next(), S::LANES, x);
            }
        }
        if !to.codes.data.is_null() {
            let (factor, term) = (s.load(to.coding[0].add(at.column)), s.load(to.coding[1].add(at.column)));
            let step = 4 * to.codes.step;
            let mut rows = Cursor::new(to.codes.data, at.row * step + at.column, step);
            for &x in &x {
                s.store_codes(rows.next(), s.fma(x, factor, term));
            }
        }
        if BF16 && !to.pairs.data.is_null() {
            let mut rows = Position { row: at.row / 2, ..at }.in_tile(to.pairs);
            for i in 0..R.div_ceil(2) {
                let high = if 2 * i + 1 < R { x[2 * i + 1] } else { s.zero() };
                s.store(rows.next(), s.pair_bf16(x[2 * i], high));
            }
        }
    }
}

#[inline(always)]
pub unsafe fn store<S: Simd, const BF16: bool>(s: S, writer: &Writer, block: Block, from: Tile) {
    // SAFETY: the caller vouches for the block and the tile.
    unsafe { sweep!(store_register(s, block, writer, from)) }
}

#[inline(always)]
unsafe fn store_register<S: Simd, const BF16: bool, const R: usize>(
    s: S,
    at: Position,
    writer: &Writer,
    from: Tile,
) {
    // SAFETY: the position lies in the block, and the tile and the sums have room for whole registers.
    unsafe {
        let (mut x, mut rows) = ([s.zero(); R], at.in_tile(from));
        each!(i in x = s.load(rows.next()));
        if writer.scale != 1.0 {
            each!(i in x = s.mul(x[i], s.splat(writer.scale)));
        }
        if !writer.bias.is_null() {
            let bias = s.load_some(writer.bias.add(at.channel), at.count);
            each!(i in x = s.add(x[i], bias));
        }
        activate(s, writer.act, BF16 && writer.is_approximate, &mut x);
        if !writer.add.data.is_null() {
            let other = fetch::<S, BF16, R>(s, writer.add, at);
            let scale = match writer.add_scale.is_null() {
                true => s.splat(1.0),
                false => s.load_some(writer.add_scale.add(at.channel), at.count),
            };
            each!(i in x = s.fma(other[i], scale, x[i]));
        }
        activate(s, writer.then, false, &mut x);
        // A batch norm's input serves both as the mask and as the partner in the sums.
        let mut with = x;
        if !writer.mask.values.data.is_null() {
            with = fetch::<S, BF16, R>(s, writer.mask.values, at);
            mask(s, writer.mask.act, &linear::<S, BF16, R>(s, &writer.mask, at, with), &mut x);
        }
        if !writer.sums[0].is_null() {
            let (totals, mut total) = (writer.sums[0].add(at.channel), x[0]);
            for &x in &x[1..] {
                total = s.add(total, x);
            }
            s.store(totals, s.add(s.load(totals), total));
        }
        if !writer.sums[1].is_null() {
            if writer.with.data.is_null() {
                with = x;
            } else if writer.with.data != writer.mask.values.data {
                with = fetch::<S, BF16, R>(s, writer.with, at);
            }
            let (products, mut product) = (writer.sums[1].add(at.channel), s.mul(x[0], with[0]));
            for i in 1..R {
                product = s.fma(x[i], with[i], product);
            }
            s.store(products, s.add(s.load(products), product));
        }
        if !writer.maxima.is_null() {
            let (maxima, mut peak) = (writer.maxima.add(at.channel), x[0]);
            for &x in &x[1..] {
                peak = s.max(peak, x);
            }
            s.store(maxima, s.max(s.load(maxima), peak));
        }
        if BF16 && writer.values.dtype == DType::Bf16 {
            let mut rows = at.in_tensor(writer.values);
            for &x in &x {
                s.store_bf16(prefetched(s, rows.next(), at), at.count, x);
            }
        } else if !writer.values.data.is_null() {
            let mut rows = at.in_tensor(writer.values);
            for &x in &x {
                s.store_some(prefetched(s, rows.next(), at), at.count, x);
            }
        }
    }
}
