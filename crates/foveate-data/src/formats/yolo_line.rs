//! The fields of a YOLO line. Five are a box. A longer line is a polygon, or a box with key points, a confidence
//! score or a track id, and only the whole dataset shows which.

use std::path::Path;

use rayon::prelude::*;

use crate::boxes::BoundingBox;
use crate::error::Result;
use crate::limits;
use crate::text::{self, quoted};

/// The class index and the box.
const BOX_FIELDS: usize = 5;
/// How far a box may exceed its image, or a key point its box, as a fraction of the image size.
const MARGIN: f64 = 0.02;
/// With this many lines, key points would not all look like simple polygons.
const CONCLUSIVE_LINE_COUNT: usize = 20;

/// What lines of seven or more fields hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LongLine {
    /// A box, then fields that are not needed.
    Box,
    /// A box, then this many key point fields, as `kpt_shape` declares.
    KeyPoints(usize),
    /// Vertices, then this many fields for a score and a track id.
    Polygon(usize),
    /// Either a polygon or a box with key points.
    Ambiguous,
}

/// How a dataset's lines are read.
#[derive(Clone, Copy, Debug)]
pub(super) struct LineLayout {
    long_line: LongLine,
    /// Whether a fraction in the sixth and last field is a confidence score.
    has_scores: bool,
}

impl LineLayout {
    /// Infers the layout from all `label_files`, except for what the dataset has `declared`.
    pub fn infer(label_files: &[&Path], declared: Option<LongLine>) -> Self {
        let evidence = label_files
            .par_iter()
            .map(|path| Evidence::from_file(path))
            .reduce(Evidence::default, Evidence::merge);
        // `class score x y width height` has six fields too.
        let is_score_first = evidence.shifted_boxes * 5 > evidence.score_lines;
        Self {
            long_line: declared.unwrap_or_else(|| evidence.classify_long_lines()),
            has_scores: evidence.scored_files > 0 && !is_score_first,
        }
    }

    /// The class index, and the box in fractions of the image size.
    pub fn parse_line(self, line: &str) -> Result<(usize, BoundingBox<f64>), String> {
        let fields = text::fields(line);
        if fields.len() > BOX_FIELDS && !line.contains(|c: char| c.is_whitespace() || matches!(c, '.' | ';'))
        {
            return Err("commas serve as both separator and decimal mark; part the fields with spaces".into());
        }
        let values = fields.iter().map(|field| text::number(field)).collect::<Result<Vec<_>, _>>()?;
        let bounds =
            self.parse_bounds(&values).map_err(|cause| format!("{} fields, {cause}", values.len()))?;
        if bounds.width().max(bounds.height()) > 2.0 || bounds.x2.max(bounds.y2) > 10.0 {
            return Err("the values are pixels; YOLO labels are fractions of the image, from 0 to 1".into());
        }
        if !is_index(values[0]) {
            return Err(format!("{} is not a class index", quoted(fields[0])));
        }
        Ok((values[0] as usize, bounds))
    }

    fn parse_bounds(self, values: &[f64]) -> Result<BoundingBox<f64>, &'static str> {
        const EXPECTED: &str = "where a box has 5 and a polygon an odd count from 7";
        let rest = values.get(BOX_FIELDS..).ok_or(EXPECTED)?;
        match (rest, self.long_line) {
            ([], _) => {}
            (&[last], _) if is_index(last) || self.has_scores && is_fraction(last) => {}
            ([_], _) => {
                return Err(
                    "and the dataset does not show that the last is a confidence score or a track id; \
                            write a box as `class x y width height`, and a rotated box as its four corners",
                );
            }
            (_, LongLine::Box) => {}
            (_, LongLine::KeyPoints(count))
                if rest.len().is_multiple_of(2)
                    || rest.len().checked_sub(count).is_some_and(|extra| extra <= 2) => {}
            (_, LongLine::KeyPoints(_)) => return Err("which does not match kpt_shape"),
            (_, LongLine::Polygon(extra_count)) => {
                let coordinates = &values[1..values.len() - extra_count];
                let is_polygon = coordinates.len() >= 6 && coordinates.len().is_multiple_of(2);
                return BoundingBox::around(list_points(coordinates, 2))
                    .filter(|_| is_polygon)
                    .ok_or(EXPECTED);
            }
            (_, LongLine::Ambiguous) => {
                return Err(
                    "which is ambiguous: in data.yaml, set `kpt_shape` if it is a box with key points, \
                            or `task: segment` if it is a polygon",
                );
            }
        }
        Ok(to_box(&values[1..]).ordered())
    }
}

/// Counts of the lines that support each reading.
#[derive(Default)]
struct Evidence {
    box_lines: usize,
    /// Lines of six fields that end in a fraction.
    score_lines: usize,
    /// Of those, the lines whose last four fields fit the image as a box while their first four do not.
    shifted_boxes: usize,
    /// Files that consist mostly of `score_lines`.
    scored_files: usize,
    /// Lines of seven or more fields, which all the remaining counts are among.
    long_lines: usize,
    /// The smallest and the largest field count.
    field_counts: Option<(usize, usize)>,
    /// Lines with an even field count that end in a fraction or an index.
    even_lines: usize,
    /// Lines that end in an index.
    index_endings: usize,
    /// Lines with a value that is too large for a vertex.
    non_polygons: usize,
    /// Lines that start with a box that fits the image.
    fitting_boxes: usize,
    /// Lines with integers where visibility flags or a track id belong.
    integer_tails: usize,
    /// Lines whose points lie within the leading box.
    contained_points: usize,
    /// Lines that are rotated boxes.
    parallelograms: usize,
    /// Lines that would be self-intersecting polygons.
    self_intersections: usize,
    /// Lines in which the box size, read as a vertex, lies far from the other vertices.
    outlying_sizes: usize,
}

impl Evidence {
    /// Faults are ignored here, as the reader reports them.
    fn from_file(path: &Path) -> Self {
        let (contents, mut evidence) =
            (text::read(path, limits::LABEL_BYTES).unwrap_or_default(), Self::default());
        for fields in text::lines(&contents).map(|(_, line)| text::fields(line)) {
            if fields.len() <= BOX_FIELDS {
                evidence.box_lines += 1;
            } else if let Ok(values) = fields.into_iter().map(text::number).collect::<Result<Vec<_>, _>>() {
                evidence = evidence.merge(Self::from_line(&values));
            }
        }
        Self { scored_files: (evidence.score_lines > evidence.box_lines).into(), ..evidence }
    }

    fn from_line(values: &[f64]) -> Self {
        let (bounds, rest, last) = (to_box(&values[1..]), &values[BOX_FIELDS..], values[values.len() - 1]);
        if rest.len() == 1 {
            let is_score = is_fraction(last) && !is_index(last);
            let is_shifted = is_score && !fits_image(&bounds) && fits_image(&to_box(&values[2..]));
            return Self {
                score_lines: is_score.into(),
                shifted_boxes: is_shifted.into(),
                ..Self::default()
            };
        }
        let is_contained = fits_image(&bounds) && has_points_within(rest, &bounds);
        let vertices: Vec<_> = list_points(&values[1..], 2).collect();
        Self {
            long_lines: 1,
            field_counts: Some((values.len(), values.len())),
            even_lines: (values.len().is_multiple_of(2) && (is_fraction(last) || is_index(last))).into(),
            index_endings: is_index(last).into(),
            non_polygons: rest.iter().any(|&value| value >= 2.0).into(),
            fitting_boxes: fits_image(&bounds).into(),
            integer_tails: has_integer_tail(rest).into(),
            contained_points: is_contained.into(),
            parallelograms: is_parallelogram(&vertices).into(),
            self_intersections: (is_contained && intersects_itself(&vertices)).into(),
            outlying_sizes: (is_contained && has_outlying_second_vertex(&vertices)).into(),
            ..Self::default()
        }
    }

    fn merge(self, other: Self) -> Self {
        let ranges = self.field_counts.into_iter().chain(other.field_counts);
        Self {
            box_lines: self.box_lines + other.box_lines,
            score_lines: self.score_lines + other.score_lines,
            shifted_boxes: self.shifted_boxes + other.shifted_boxes,
            scored_files: self.scored_files + other.scored_files,
            long_lines: self.long_lines + other.long_lines,
            field_counts: ranges.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))),
            even_lines: self.even_lines + other.even_lines,
            index_endings: self.index_endings + other.index_endings,
            non_polygons: self.non_polygons + other.non_polygons,
            fitting_boxes: self.fitting_boxes + other.fitting_boxes,
            integer_tails: self.integer_tails + other.integer_tails,
            contained_points: self.contained_points + other.contained_points,
            parallelograms: self.parallelograms + other.parallelograms,
            self_intersections: self.self_intersections + other.self_intersections,
            outlying_sizes: self.outlying_sizes + other.outlying_sizes,
        }
    }

    fn classify_long_lines(&self) -> LongLine {
        let Some((min_fields, max_fields)) = self.field_counts else { return LongLine::Polygon(0) };
        let is_all = |count: usize| count == self.long_lines;
        let is_majority = |count: usize| count * 5 >= self.long_lines * 4;
        // Polygons mix with plain boxes and differ in length. A track id may be absent from some lines.
        let is_uniform = self.box_lines == 0 && max_fields - min_fields <= 1;
        let may_be_boxes = is_uniform && is_majority(self.fitting_boxes) && !is_majority(self.parallelograms);
        if is_all(self.integer_tails) && (may_be_boxes || self.non_polygons > 0) {
            return LongLine::Box;
        }
        if may_be_boxes && is_majority(self.contained_points) {
            let outliers = if self.long_lines >= 3 { self.outlying_sizes } else { 0 };
            if self.self_intersections.max(outliers) * 2 >= self.long_lines {
                return LongLine::Box;
            } else if self.long_lines < CONCLUSIVE_LINE_COUNT {
                return LongLine::Ambiguous;
            }
        }
        if is_all(self.even_lines) {
            LongLine::Polygon(1)
        } else if is_all(self.index_endings) && self.non_polygons > 0 {
            LongLine::Polygon(2)
        } else if self.non_polygons > 0 && is_majority(self.fitting_boxes) {
            LongLine::Ambiguous
        } else {
            LongLine::Polygon(0)
        }
    }
}

type Point = (f64, f64);

fn is_index(value: f64) -> bool {
    value >= 0.0 && value.fract() == 0.0
}

fn is_fraction(value: f64) -> bool {
    (0.0..=1.0).contains(&value)
}

fn to_box(values: &[f64]) -> BoundingBox<f64> {
    BoundingBox::from_centre(values[0], values[1], values[2], values[3])
}

/// The first two of every `stride` values.
fn list_points(values: &[f64], stride: usize) -> impl Iterator<Item = Point> {
    values.chunks_exact(stride).map(|point| (point[0], point[1]))
}

fn is_within(bounds: &BoundingBox<f64>, margin: f64, (x, y): Point) -> bool {
    (bounds.x1 - margin..=bounds.x2 + margin).contains(&x)
        && (bounds.y1 - margin..=bounds.y2 + margin).contains(&y)
}

fn fits_image(bounds: &BoundingBox<f64>) -> bool {
    !bounds.is_empty() && bounds.to_array().iter().all(|edge| (-MARGIN..=1.0 + MARGIN).contains(edge))
}

/// Whether `rest` is a score and a track id in either order, or key points with visibility flags.
fn has_integer_tail(rest: &[f64]) -> bool {
    match *rest {
        [a, b] => is_fraction(a) && (is_index(b) || b == -1.0) || is_index(a) && is_fraction(b),
        _ => rest.as_chunks::<3>().0.iter().all(|[_, _, flag]| [0.0, 1.0, 2.0].contains(flag)),
    }
}

/// Whether `rest` is key points within `bounds`, of two or three values each. An absent point is not positive.
fn has_points_within(rest: &[f64], bounds: &BoundingBox<f64>) -> bool {
    // A score and a track id may follow the points.
    [(2, 0), (3, 0), (2, 2)].into_iter().any(|(stride, extra_count)| {
        let points: Vec<_> = list_points(&rest[..rest.len() - extra_count], stride)
            .filter(|&(x, y)| x > 0.0 || y > 0.0)
            .collect();
        let inside_count = points.iter().filter(|&&point| is_within(bounds, MARGIN, point)).count();
        let has_valid_end = extra_count == 0 || is_index(rest[rest.len() - 1]);
        has_valid_end && inside_count > 0 && inside_count * 10 >= points.len() * 9
    })
}

/// A fifth point may be the first one again, or a score and a track id.
fn is_parallelogram(vertices: &[Point]) -> bool {
    matches!(*vertices, [a, b, c, d] | [a, b, c, d, _] if (a.0 + c.0 - b.0 - d.0).hypot(a.1 + c.1 - b.1 - d.1) < 0.005)
}

fn intersects_itself(vertices: &[Point]) -> bool {
    // Bounds the quadratic cost. Key points cross well within this many.
    const MAX_EDGES: usize = 32;
    let next_vertices = vertices.iter().cycle().skip(1);
    let edges: Vec<_> = vertices.iter().zip(next_vertices).take(MAX_EDGES).collect();
    let separates = |(a, b): (&Point, &Point), (c, d): (&Point, &Point)| {
        let side = |point: &Point| (b.0 - a.0) * (point.1 - a.1) - (b.1 - a.1) * (point.0 - a.0);
        side(c) * side(d) < -1e-18
    };
    edges
        .iter()
        .any(|&first| edges.iter().any(|&second| separates(first, second) && separates(second, first)))
}

fn has_outlying_second_vertex(vertices: &[Point]) -> bool {
    let others = vertices[..1].iter().chain(&vertices[2..]).copied();
    BoundingBox::around(others)
        .is_some_and(|bounds| !is_within(&bounds, bounds.width().max(bounds.height()), vertices[1]))
}

pub(super) fn recognise(start: &str) -> usize {
    let is_label = |(_, line): (usize, &str)| {
        let fields = text::fields(line);
        fields.len() >= 5 && fields.iter().all(|field| text::number(field).is_ok())
    };
    let is_kitti = (super::kitti::CODEC.recognise)(start) > 0;
    (!is_kitti && text::lines(start).take(3).any(is_label)).into()
}
