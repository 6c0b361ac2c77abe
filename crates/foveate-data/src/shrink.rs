//! From an image's file straight to another size.

use std::path::Path;

use crate::error::{Error, Result};
use crate::picture::{self, Band, Header, Picture, Stripes, Upright};
use crate::resize::{Filter, resize, resize_rows};
use crate::{files, limits};

/// The rows that gather before they are shrunk. Each turn costs a new table of weights.
const GATHERED_ROWS: u32 = 128;

/// Decodes and resizes. A large JPEG is shrunk as it is decoded, and so takes little memory.
///
/// The pixels are those of [`Picture::open`] and [`resize`], but that rounding may move a few by one level.
#[derive(Debug, Clone, Copy)]
pub struct Shrink {
    /// The levels of a 16-bit image that become black and white.
    pub band: Band,
    /// How new pixels are made.
    pub filter: Filter,
    /// Whether the image is requested at its own size too.
    pub keep_whole: bool,
}

/// What a [`Shrink`] gives.
#[derive(Debug, Clone)]
pub struct Shrunk {
    /// The image at its new size.
    pub picture: Picture,
    /// Its own upright width and height.
    pub size: [u32; 2],
    /// The image at its own size, if that was requested.
    pub whole: Option<Picture>,
}

impl Shrink {
    /// An image file, at the size that `size_for` gives for its own.
    pub fn open(&self, path: &Path, size_for: impl Fn([u32; 2]) -> [u32; 2]) -> Result<Shrunk> {
        self.decode(&files::read(path, limits::IMAGE_BYTES)?, size_for).map_err(|error| match error {
            Error::Invalid(cause) => Error::file(path, cause),
            other => other,
        })
    }

    /// The same for a file's bytes.
    pub fn decode(&self, bytes: &[u8], size_for: impl Fn([u32; 2]) -> [u32; 2]) -> Result<Shrunk> {
        if let Some(shrunk) = Stripes::of(bytes).and_then(|stripes| self.stream(stripes, &size_for)) {
            return Ok(shrunk);
        }
        let whole = Picture::flatten(picture::decode(bytes).map_err(Error::Invalid)?, self.band);
        let size = [whole.width(), whole.height()];
        let [width, height] = size_for(size);
        let image = resize(&whole, width, height, self.filter)?;
        Ok(Shrunk { picture: image, size, whole: self.keep_whole.then_some(whole) })
    }

    fn stream(&self, stripes: Stripes, size_for: &dyn Fn([u32; 2]) -> [u32; 2]) -> Option<Shrunk> {
        let (header, size) = (stripes.header, <[u32; 2]>::from(stripes.header.upright_size()));
        let [width, height] = size_for(size);
        ((1..size[0]).contains(&width) && (1..size[1]).contains(&height)).then_some(())?;
        let target = if header.is_transposed() { [height, width] } else { [width, height] };
        let mut rows = Rows::new(header, target, self.filter);
        let mut whole = if self.keep_whole { Some(Upright::new(header)?) } else { None };
        stripes.each(|stripe| {
            whole.as_mut().map_or(Some(()), |whole| whole.push(stripe))?;
            rows.push(stripe)
        })?;
        let mut upright = Upright::new(Header { stored_size: target.into(), ..header })?;
        upright.push(&rows.output)?;
        Some(Shrunk { picture: upright.finish()?, size, whole: whole.and_then(Upright::finish) })
    }
}

/// Shrinks a stored image whose rows arrive in order.
struct Rows {
    header: Header,
    target: [u32; 2],
    filter: Filter,
    /// The rows from `first` that are still needed.
    window: Vec<u8>,
    first: u32,
    seen: u32,
    output: Vec<u8>,
}

impl Rows {
    fn new(header: Header, target: [u32; 2], filter: Filter) -> Self {
        Self { header, target, filter, window: Vec::new(), first: 0, seen: 0, output: Vec::new() }
    }

    fn push(&mut self, stripe: &[u8]) -> Option<()> {
        let (width, height) = self.header.stored_size;
        let count = (stripe.len() / (width as usize * 3)) as u32;
        self.seen += count;
        if !self.header.is_transposed() {
            self.window.extend_from_slice(stripe);
            let is_due = self.seen == height || self.seen - self.first >= GATHERED_ROWS;
            return if is_due { self.shrink_window() } else { Some(()) };
        }
        // `resize` rounds after shrinking the upright image's columns, which are these rows.
        let narrowed =
            resize_rows(stripe, width, 0.0..f64::from(count), [self.target[0], count], self.filter);
        self.window.extend(narrowed.ok()?);
        if self.seen == height {
            self.output =
                resize_rows(&self.window, self.target[0], 0.0..f64::from(height), self.target, self.filter)
                    .ok()?;
        }
        Some(())
    }

    /// Makes every new row whose old rows have all come, and forgets those that no later one needs.
    fn shrink_window(&mut self) -> Option<()> {
        let ((width, height), [new_width, new_height]) = (self.header.stored_size, self.target);
        let edge = |new_row: u32| f64::from(new_row) * f64::from(height) / f64::from(new_height);
        // The filter reaches half a new row beyond a new row's edges, and rounding one old row more.
        let reach = edge(1) / 2.0 + 1.0;
        let done = (self.output.len() / (new_width as usize * 3)) as u32;
        let ready =
            if self.seen == height { new_height } else { ((f64::from(self.seen) - reach) / edge(1)) as u32 };
        if ready > done {
            let span = edge(done) - f64::from(self.first)..edge(ready) - f64::from(self.first);
            self.output
                .extend(resize_rows(&self.window, width, span, [new_width, ready - done], self.filter).ok()?);
            let first = ((edge(ready) - reach) as u32).max(self.first);
            self.window.drain(..(first - self.first) as usize * width as usize * 3);
            self.first = first;
        }
        Some(())
    }
}
