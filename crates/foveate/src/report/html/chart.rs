//! Line charts as inline SVG.

use foveate_eval::CurvePoint;
use maud::{Html, html};

const WIDTH: f64 = 340.0;
const HEIGHT: f64 = 220.0;
/// The margins around the plot: left, top, right and bottom.
const MARGINS: [f64; 4] = [42.0, 8.0, 12.0, 36.0];

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [&str; 8] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#999933"];

/// The points of one line.
pub(crate) type Line = Vec<(f64, f64)>;

/// Lines on shared axes. Each has the colour of its place in [`legend`].
pub(crate) struct Chart<'a> {
    pub title: &'a str,
    /// The names of the x and y axes.
    pub axes: [&'a str; 2],
    /// Whether both axes run from 0 to 1, whatever the lines do.
    pub is_unit: bool,
    pub lines: Vec<Line>,
}

/// Round numbers around a range.
struct Axis {
    low: f64,
    high: f64,
    step: f64,
}

impl Axis {
    const UNIT: Self = Self { low: 0.0, high: 1.0, step: 0.2 };

    fn around(values: impl Iterator<Item = f64>, least_step: f64) -> Self {
        let (low, high) =
            values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
        if low > high {
            return Self::UNIT;
        }
        let rough = ((high - low) / 5.0).max(least_step);
        let power = 10_f64.powf(rough.log10().floor());
        let step = power * [1.0, 2.0, 5.0].into_iter().find(|factor| power * factor >= rough).unwrap_or(10.0);
        let low = (low / step).floor() * step;
        Self { low, high: ((high / step).ceil() * step).max(low + step), step }
    }

    fn share(&self, value: f64) -> f64 {
        (value - self.low) / (self.high - self.low)
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        let values = (0..=((self.high - self.low) / self.step).round() as u32)
            .map(|tick| self.low + f64::from(tick) * self.step);
        values.map(move |value| (value, format!("{value:.decimals$}")))
    }
}

impl<'a> Chart<'a> {
    /// Something over the epochs.
    pub fn over_epochs(title: &'a str, what: &'a str, lines: Vec<Line>) -> Self {
        Self { title, axes: ["epoch", what], is_unit: false, lines }
    }

    /// Precision over recall.
    pub fn precision_recall(title: &'a str, lines: Vec<Line>) -> Self {
        Self { title, axes: ["recall", "precision"], is_unit: true, lines }
    }

    pub fn draw(&self) -> Html {
        let points = || self.lines.iter().flatten();
        let (across, up) = match self.is_unit {
            true => (Axis::UNIT, Axis::UNIT),
            false => (
                Axis::around(points().map(|point| point.0), 1.0),
                Axis::around(points().map(|point| point.1), 0.001),
            ),
        };
        let [left, top, right, bottom] = [MARGINS[0], MARGINS[1], WIDTH - MARGINS[2], HEIGHT - MARGINS[3]];
        let tenths = |pixels: f64| (pixels * 10.0).round() / 10.0;
        let x = |value: f64| tenths(left + across.share(value) * (right - left));
        let y = |value: f64| tenths(bottom - up.share(value) * (bottom - top));
        let path = |line: &Line| {
            line.iter().map(|point| format!("{},{} ", x(point.0), y(point.1))).collect::<String>()
        };
        html! {
            figure {
                figcaption { (self.title) }
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(self.title) {
                    @for (value, label) in across.ticks() {
                        line x1=(x(value)) x2=(x(value)) y1=(top) y2=(bottom) {}
                        text x=(x(value)) y=(bottom + 14.0) text-anchor="middle" { (label) }
                    }
                    @for (value, label) in up.ticks() {
                        line x1=(left) x2=(right) y1=(y(value)) y2=(y(value)) {}
                        text x=(left - 4.0) y=(y(value) + 4.0) text-anchor="end" { (label) }
                    }
                    text x=(left.midpoint(right)) y=(HEIGHT - 5.0) text-anchor="middle" { (self.axes[0]) }
                    text transform="rotate(-90)" x=(-top.midpoint(bottom)) y="9" text-anchor="middle" { (self.axes[1]) }
                    @for (line, colour) in self.lines.iter().zip(COLOURS.iter().cycle()) {
                        polyline points=(path(line)) stroke=(colour) {}
                        @if line.len() <= 15 {
                            @for point in line { circle cx=(x(point.0)) cy=(y(point.1)) r="2.5" fill=(colour) {} }
                        }
                    }
                }
            }
        }
    }
}

/// The names of the lines of the charts that follow.
pub(crate) fn legend<'a>(names: impl Iterator<Item = &'a str>) -> Html {
    html! {
        p.legend {
            @for (name, colour) in names.zip(COLOURS.iter().cycle()) {
                span { i style={ "background:" (colour) } {} (name) }
            }
        }
    }
}

/// The precision at each hundredth of recall, from 0 to 1.
pub(crate) fn precisions(curve: &[CurvePoint]) -> Vec<f64> {
    let reaching = |recall: f64| curve.get(curve.partition_point(|point| point.recall < recall));
    (0..=100)
        .map(|percent| reaching(f64::from(percent) / 100.0).map_or(0.0, |point| point.precision))
        .collect()
}

/// The line of what [`precisions`] gives.
pub(crate) fn over_recall(precisions: impl IntoIterator<Item = f64>) -> Line {
    (0..).map(|percent| f64::from(percent) / 100.0).zip(precisions).collect()
}
