//! One image's labels as a reader found them.

use std::fmt::Display;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use super::tree::{Tree, portable_path};
use crate::boxes::BoundingBox;
use crate::error::{Error, Result};
use crate::files::{is_image, parent_directory};
use crate::limits;
use crate::picture::Header;
use crate::problem::{Problem, ProblemKind};
use crate::sample::{ImageSource, Object, Sample};
use crate::text::{self, quoted};

/// A sample before its image has been looked at and its classes numbered.
#[derive(Default)]
pub(super) struct Entry {
    /// Its size is the one that the labels state, or 0.
    pub sample: Sample,
    /// The class name of each object.
    pub names: Vec<String>,
    /// Whether boxes are in fractions of the image's size.
    pub is_relative: bool,
    /// Whether the labelling tool is known to give boxes for the upright image, whatever size it states.
    pub is_upright: bool,
    /// The image's header, if the labels state its stored size and EXIF data transposes it.
    pub stored_header: Option<Header>,
    /// Where the label file describes the image.
    pub line: Option<usize>,
    pub problems: Vec<Problem>,
}

impl Entry {
    /// An entry with no boxes or image yet.
    pub fn new(id: String, label_file: Option<&Path>) -> Self {
        let image = ImageSource::Missing(PathBuf::from(&id));
        let sample =
            Sample { id, picture: image, label_file: label_file.map(Path::to_owned), ..Sample::default() };
        Self { sample, ..Self::default() }
    }

    pub fn push(&mut self, name: impl Into<String>, object: Object) {
        self.names.push(name.into());
        self.sample.objects.push(Object { bounds: object.bounds.ordered(), ..object });
    }

    /// Records a problem with the label file, or with the image if there is none.
    pub fn report(&mut self, kind: ProblemKind, line: Option<usize>, message: impl Display) {
        let file = self.sample.label_file.as_deref().unwrap_or(self.sample.picture.path());
        self.problems.push(Problem::new(kind, file, line, message));
    }

    /// Gives `parse` each line of a text file with its number, and records the faults that it returns.
    pub fn read_lines(
        &mut self,
        path: &Path,
        parse: impl Fn(&mut Self, usize, &str) -> Result<(), String>,
    ) -> Result<()> {
        let contents = text::read(path, limits::LABEL_BYTES)?;
        if contents.trim().is_empty() {
            self.report(ProblemKind::EmptyLabel, None, "the file is empty; the image is taken as background");
        }
        for (number, line) in text::lines(&contents) {
            if let Err(cause) = parse(self, number, line) {
                self.report(ProblemKind::BadLabel, Some(number), cause);
            }
        }
        Ok(())
    }

    /// Pairs the entry with the image that `label` calls `name`, unless it has one or a tie already.
    pub fn find_image(&mut self, tree: &Tree, label: &Path, name: &str, split: Option<&str>) {
        if self.sample.has_image() || !self.problems.is_empty() {
            return;
        }
        self.set_image(tree.image_named(label, name, split));
        // A path may lead out of the set's directory, as LabelMe's `../images/a.jpg` does.
        if !self.sample.has_image() && self.problems.is_empty() {
            let as_written = parent_directory(label).join(portable_path(name));
            self.set_image(Ok(Some(as_written.as_path()).filter(|path| is_image(path) && path.is_file())));
        }
    }

    /// Takes the outcome of a search for the image.
    pub fn set_image(&mut self, found: Result<Option<&Path>, String>) {
        match found {
            Ok(Some(path)) => self.sample.picture = ImageSource::File(path.to_owned()),
            Ok(None) => {}
            Err(ambiguity) => self.report(ProblemKind::Ambiguous, self.line, ambiguity),
        }
    }

    /// Fractions of an image that is not there mean nothing.
    pub(super) fn has_pixel_boxes(&self) -> bool {
        !self.is_relative || self.sample.width > 0
    }

    fn header(&self) -> Option<Result<Header>> {
        match &self.sample.picture {
            ImageSource::Missing(_) => None,
            ImageSource::File(path) => Some(Header::of_file(path)),
            source @ ImageSource::Embedded(path) => Some(
                source
                    .read()
                    .and_then(|bytes| Header::read(Cursor::new(bytes)).map_err(|e| Error::file(path, e))),
            ),
        }
    }

    /// Reads the size of the upright image, and converts fractions of it to pixels.
    pub(super) fn resolve_size(&mut self) {
        let name = self.sample.picture.path().to_owned();
        match self.header() {
            Some(Ok(header)) => self.fit_to(header),
            Some(Err(error)) => {
                self.problems.push(error.into_problem(ProblemKind::BadPicture, &name));
                self.sample.picture = ImageSource::Missing(name);
            }
            None if self.problems.iter().any(|problem| problem.kind == ProblemKind::Ambiguous) => {}
            None => {
                let message = format!("no image {} was found", quoted(&name.to_string_lossy()));
                self.report(ProblemKind::MissingPicture, self.line, message);
            }
        }
        if self.is_relative {
            let (width, height) = (self.sample.width.into(), self.sample.height.into());
            self.move_boxes(|bounds| {
                bounds.scale(width, height).to_array().map(super::export::decimal).into()
            });
        }
    }

    fn fit_to(&mut self, header: Header) {
        let (stated, upright) = ((self.sample.width, self.sample.height), header.upright_size());
        (self.sample.width, self.sample.height) = upright;
        if stated == upright || stated.0 == 0 || stated.1 == 0 {
            return;
        }
        if stated != header.stored_size {
            let message = format!(
                "the labels are for a {}x{} image, but {} is {}x{}",
                stated.0,
                stated.1,
                self.sample.picture.path().display(),
                upright.0,
                upright.1
            );
            return self.report(ProblemKind::SizeMismatch, self.line, message);
        }
        self.stored_header = (!self.is_upright).then_some(header);
    }

    pub fn move_boxes(&mut self, change: impl Fn(&BoundingBox<f64>) -> BoundingBox<f64>) {
        for region in &mut self.sample.regions {
            region.bounds = change(&region.bounds);
        }
        for object in &mut self.sample.objects {
            object.bounds = change(&object.bounds);
        }
    }

    pub(super) fn check_boxes(&mut self) {
        let count = self.sample.objects.len();
        if count > limits::BOXES_PER_IMAGE {
            let message = format!("{count} boxes in an image, over the limit of {}", limits::BOXES_PER_IMAGE);
            return self.report(ProblemKind::BadLabel, self.line, message);
        }
        let image = self.sample.picture.path().file_name().unwrap_or_default().to_string_lossy();
        let mut found = Vec::new();
        for ((object, problem_kind), name) in self.sample.objects_with_problems().zip(&self.names) {
            let (kind, what) = match problem_kind {
                _ if !object.bounds.to_f32().is_finite() => (ProblemKind::BadLabel, "is not finite"),
                Some(kind @ ProblemKind::EmptyBox) => {
                    (kind, "has no area, or is one pixel thin; training leaves it out")
                }
                Some(kind @ ProblemKind::OutsideBox) => {
                    (kind, "lies outside the image; training leaves it out")
                }
                Some(kind @ ProblemKind::DuplicateBox) => (kind, "is listed twice; training takes it once"),
                Some(kind) => (kind, "reaches outside the image; training clips it"),
                None => continue,
            };
            let edges = object.bounds.to_f32().to_array();
            found.push((kind, object.line, format!("the {} box {edges:?} of {image} {what}", quoted(name))));
        }
        for (kind, line, message) in found {
            self.report(kind, line, message);
        }
    }
}
