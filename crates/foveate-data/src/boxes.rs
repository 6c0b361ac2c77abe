//! The one box type.

use num_traits::Float;
use serde::{Deserialize, Serialize};

/// An upright rectangle in continuous, zero-based pixels: a whole 640×480 image is `(0, 0, 640, 480)`.
///
/// Networks work in `f32`, the default. Labels and scoring use `f64`, as the benchmarks' own tools do.
/// It is serialised as `[x1, y1, x2, y2]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[T; 4]", into = "[T; 4]")]
pub struct BoundingBox<T: Float = f32> {
    /// Left edge.
    pub x1: T,
    /// Top edge.
    pub y1: T,
    /// Right edge.
    pub x2: T,
    /// Bottom edge.
    pub y2: T,
}

impl<T: Float> BoundingBox<T> {
    /// The box with these edges, taken as given.
    pub fn new(x1: T, y1: T, x2: T, y2: T) -> Self {
        Self { x1, y1, x2, y2 }
    }

    /// The box with this top left corner and size.
    pub fn from_corner(x: T, y: T, width: T, height: T) -> Self {
        Self::new(x, y, x + width, y + height)
    }

    /// The box with this centre and size.
    pub fn from_centre(x: T, y: T, width: T, height: T) -> Self {
        Self::new(x - half(width), y - half(height), x + half(width), y + half(height))
    }

    /// The smallest box around the points, or `None` if there is no point.
    pub fn around(points: impl IntoIterator<Item = (T, T)>) -> Option<Self> {
        points.into_iter().map(|(x, y)| Self::new(x, y, x, y)).reduce(|all, point| all.enclose(&point))
    }

    /// The same rectangle with `x1 <= x2` and `y1 <= y2`.
    #[must_use]
    pub fn ordered(&self) -> Self {
        Self::new(self.x1.min(self.x2), self.y1.min(self.y2), self.x1.max(self.x2), self.y1.max(self.y2))
    }

    /// `x2 - x1`.
    pub fn width(&self) -> T {
        self.x2 - self.x1
    }

    /// `y2 - y1`.
    pub fn height(&self) -> T {
        self.y2 - self.y1
    }

    /// The centre, as `(x, y)`.
    pub fn centre(&self) -> (T, T) {
        (half(self.x1 + self.x2), half(self.y1 + self.y2))
    }

    /// The area; 0 if the edges are out of order.
    pub fn area(&self) -> T {
        self.width().max(T::zero()) * self.height().max(T::zero())
    }

    /// Whether the box covers nothing.
    pub fn is_empty(&self) -> bool {
        !(self.x2 > self.x1 && self.y2 > self.y1)
    }

    /// Whether no edge is NaN or infinite.
    pub fn is_finite(&self) -> bool {
        self.to_array().iter().all(|edge| edge.is_finite())
    }

    /// The area that both boxes cover.
    pub fn intersection(&self, other: &Self) -> T {
        Self::new(self.x1.max(other.x1), self.y1.max(other.y1), self.x2.min(other.x2), self.y2.min(other.y2))
            .area()
    }

    /// Intersection over union; 0 if the boxes share no area.
    pub fn iou(&self, other: &Self) -> T {
        let shared = self.intersection(other);
        if shared > T::zero() { shared / (self.area() + other.area() - shared) } else { T::zero() }
    }

    /// The fraction of this box that lies in `other`; 0 if the boxes share no area.
    pub fn fraction_inside(&self, other: &Self) -> T {
        let shared = self.intersection(other);
        if shared > T::zero() { shared / self.area() } else { T::zero() }
    }

    /// The smallest box around both.
    #[must_use]
    pub fn enclose(&self, other: &Self) -> Self {
        Self::new(self.x1.min(other.x1), self.y1.min(other.y1), self.x2.max(other.x2), self.y2.max(other.y2))
    }

    /// The smallest axis-aligned box around this one, rotated about its centre by `radians`.
    #[must_use]
    pub fn enclose_rotated(&self, radians: T) -> Self {
        let (sin, cos) = radians.sin_cos();
        if sin == T::zero() {
            return *self;
        }
        let ((x, y), width, height) = (self.centre(), self.width().abs(), self.height().abs());
        Self::from_centre(
            x,
            y,
            width * cos.abs() + height * sin.abs(),
            width * sin.abs() + height * cos.abs(),
        )
    }

    /// The part inside an image of this size, which is empty if the box lies outside.
    #[must_use]
    pub fn clip(&self, width: T, height: T) -> Self {
        let clamp = |edge: T, limit: T| edge.max(T::zero()).min(limit);
        Self::new(
            clamp(self.x1, width),
            clamp(self.y1, height),
            clamp(self.x2, width),
            clamp(self.y2, height),
        )
    }

    /// The box in an image stretched by these factors.
    #[must_use]
    pub fn scale(&self, x: T, y: T) -> Self {
        Self::new(self.x1 * x, self.y1 * y, self.x2 * x, self.y2 * y)
    }

    /// The box moved right by `x` and down by `y`.
    #[must_use]
    pub fn translate(&self, x: T, y: T) -> Self {
        Self::new(self.x1 + x, self.y1 + y, self.x2 + x, self.y2 + y)
    }

    /// The box in the left-to-right mirror image of an image of this width.
    #[must_use]
    pub fn mirror(&self, width: T) -> Self {
        Self::new(width - self.x2, self.y1, width - self.x1, self.y2)
    }

    /// `[x1, y1, x2, y2]`.
    pub fn to_array(&self) -> [T; 4] {
        [self.x1, self.y1, self.x2, self.y2]
    }
}

impl BoundingBox<f32> {
    /// The same box in double precision.
    pub fn to_f64(&self) -> BoundingBox<f64> {
        self.to_array().map(f64::from).into()
    }
}

impl BoundingBox<f64> {
    /// COCO's `[x, y, width, height]`. A size that was read with a few decimals comes back as it was written.
    pub fn to_corner_and_size(&self) -> [f64; 4] {
        let size = |start: f64, end: f64| {
            let short = ((end - start) * 1e9).round() / 1e9;
            if start + short == end { short } else { end - start }
        };
        [self.x1, self.y1, size(self.x1, self.x2), size(self.y1, self.y2)]
    }

    /// The nearest box in single precision.
    pub fn to_f32(&self) -> BoundingBox<f32> {
        self.to_array().map(|edge| edge as f32).into()
    }
}

impl<T: Float> From<[T; 4]> for BoundingBox<T> {
    fn from([x1, y1, x2, y2]: [T; 4]) -> Self {
        Self::new(x1, y1, x2, y2)
    }
}

impl<T: Float> From<BoundingBox<T>> for [T; 4] {
    fn from(bounds: BoundingBox<T>) -> Self {
        bounds.to_array()
    }
}

fn half<T: Float>(value: T) -> T {
    value / (T::one() + T::one())
}
