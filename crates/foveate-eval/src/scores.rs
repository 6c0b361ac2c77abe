//! The outcome of scoring.

use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::protocol::Protocol;

/// How well detections match labels. Every figure runs from 0 to 1.
///
/// It is serialised as `{"protocol", "map", "metrics": {name: value}, "classes": {name: ap}, "notes"}`,
/// where `classes` holds those that have an AP.
#[derive(Clone, Debug, PartialEq)]
pub struct Scores {
    /// The rules that were followed.
    pub protocol: Protocol,
    /// The mean of the classes' APs; 0 if no class has one.
    pub map: f64,
    /// The protocol's own figures, in its order. COCO gives -1 for a size that no object has.
    pub metrics: Vec<(String, f64)>,
    /// One for each of the dataset's classes, in its order.
    pub classes: Vec<ClassScore>,
    /// What a reader needs to know about these figures.
    pub notes: Vec<String>,
}

/// How well one class was found.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct ClassScore {
    /// The class.
    pub name: String,
    /// Average precision; `None` if the protocol counts no object of the class.
    pub ap: Option<f64>,
    /// How many objects the protocol counts.
    pub objects: usize,
    /// Precision against rising recall: at IoU 0.5 for COCO, and at the moderate level for KITTI.
    pub curve: Vec<CurvePoint>,
}

/// A point of a precision-recall curve.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct CurvePoint {
    /// The fraction of objects found.
    pub recall: f64,
    /// The best precision at this recall or any higher.
    pub precision: f64,
    /// The lowest score that is kept to reach this recall.
    pub score: f64,
}

impl Scores {
    pub(crate) fn new(protocol: Protocol, classes: Vec<ClassScore>) -> Self {
        let unscored: Vec<_> =
            classes.iter().filter(|class| class.ap.is_none()).map(|class| &*class.name).collect();
        let note = format!(
            "left out of the mean, as the protocol counts no object of theirs: {}",
            unscored.join(", ")
        );
        let notes = if unscored.is_empty() { Vec::new() } else { vec![note] };
        let map = mean(classes.iter().filter_map(|class| class.ap)).unwrap_or(0.0);
        Self { protocol, map, metrics: Vec::new(), classes, notes }
    }

    /// `map` without COCO's cap of 100 detections for each class and image, which hides recall in crowded images.
    pub fn uncapped_map(&self) -> f64 {
        self.metric(UNCAPPED_METRIC).unwrap_or(self.map)
    }

    /// The metric of this name, such as `AP50` or `Car/moderate`.
    pub fn metric(&self, name: &str) -> Option<f64> {
        self.metrics.iter().find(|(own, _)| own == name).map(|&(_, value)| value)
    }
}

impl Serialize for Scores {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let metrics = self.metrics.iter().map(|(name, value)| (name.as_str(), *value));
        let classes = self.classes.iter().filter_map(|class| Some((class.name.as_str(), class.ap?)));
        let mut fields = serializer.serialize_struct("Scores", 5)?;
        fields.serialize_field("protocol", &self.protocol)?;
        fields.serialize_field("map", &self.map)?;
        fields.serialize_field("metrics", &OrderedMap(metrics.collect()))?;
        fields.serialize_field("classes", &OrderedMap(classes.collect()))?;
        fields.serialize_field("notes", &self.notes)?;
        fields.end()
    }
}

struct OrderedMap<'a>(Vec<(&'a str, f64)>);

impl Serialize for OrderedMap<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().copied())
    }
}

/// The mean, unless there are no values.
pub(crate) fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0_u32), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}

/// Replaces each precision by the best at or after it.
pub(crate) fn make_monotonic(curve: &mut [CurvePoint]) {
    let mut best = 0.0_f64;
    for point in curve.iter_mut().rev() {
        best = best.max(point.precision);
        point.precision = best;
    }
}

/// The name of AP over all detections, which is reported where the cap lowers AP.
pub(crate) const UNCAPPED_METRIC: &str = "AP_uncapped";
