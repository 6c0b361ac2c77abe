//! Reading other tools' result files.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use foveate_data::class_names::match_names;
use foveate_data::files::{self, has_extension, safe_name, stem};
use foveate_data::json::{self, JsonFile};
use foveate_data::text::{self, quoted};
use foveate_data::{
    BoundingBox, ClassRules, Dataset, Error, Format, KittiLine, Result, Sample, Split, limits,
};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::detection::Detection;

/// Detections that were read from files.
#[derive(Clone, Debug, Default)]
pub struct Results {
    /// What the detections' classes index: the set's, then any others that the files name.
    pub classes: Vec<String>,
    /// In the order of the files.
    pub detections: Vec<Detection>,
    /// What was left out or assumed.
    pub notes: Vec<String>,
}

impl Results {
    /// Reads detections for one split of a set, from a file or a directory of them.
    ///
    /// These may be a COCO result array, the JSON lines of `foveate detect`, VOC's file per class, or a file
    /// per image in KITTI's form or in YOLO's with a score. An image that the split lacks is an error.
    pub fn read(path: impl AsRef<Path>, data: &Dataset, split: &Split) -> Result<Self> {
        let path = path.as_ref();
        let mut reader = Reader::new(data, split);
        let found =
            if path.is_dir() { files::walk(path).collect::<Result<_>>()? } else { vec![path.to_owned()] };
        let is_json = |file: &&PathBuf| has_extension(file, "json") || has_extension(file, "jsonl");
        let texts: Vec<_> = found.iter().filter(|file| has_extension(file, "txt")).collect();
        match found.iter().filter(is_json).collect::<Vec<_>>()[..] {
            _ if !texts.is_empty() => reader.read_texts(path, &texts)?,
            [only] => reader.read_json(only)?,
            [] if !path.is_dir() => reader.read_json(path)?,
            [] => return Err(Error::file(path, "no result files (.json or .txt) are here")),
            _ => return Err(Error::file(path, "several JSON files are here; name the one to score")),
        }
        let results = reader.results;
        if !results.detections.is_empty()
            && results.detections.iter().all(|found| found.class >= data.classes.len())
        {
            data.match_classes(&results.classes[data.classes.len()..])?;
        }
        Ok(results)
    }

    /// The results for the samples with these `indices`, which are then numbered in that order.
    #[must_use]
    pub fn for_samples(self, indices: &[usize]) -> Self {
        let new_index: HashMap<_, _> = indices.iter().zip(0..).collect();
        let renumber =
            |found: &Detection| Some(Detection { sample: *new_index.get(&found.sample)?, ..*found });
        Self { detections: self.detections.iter().filter_map(renumber).collect(), ..self }
    }

    /// The results for the same set after it took the [resolved](Dataset::resolve_class_rules) `rules`, which left
    /// it with `classes`.
    #[must_use]
    pub fn with_class_rules(mut self, rules: &ClassRules, classes: &[String]) -> Self {
        let mut renamed = classes.to_vec();
        let mut index: HashMap<_, _> = classes.iter().zip(0..).collect();
        let mut new_index = Vec::new();
        for name in self.classes.iter().map(|name| rules.rename.get(name).unwrap_or(name)) {
            if rules.keep.is_empty() && !index.contains_key(name) {
                index.insert(name, renamed.len());
                renamed.push(name.clone());
            }
            new_index.push(index.get(name).copied());
        }
        let kept = self
            .detections
            .iter()
            .filter_map(|found| Some(Detection { class: new_index[found.class]?, ..*found }));
        self.detections = kept.collect();
        Self { classes: renamed, ..self }
    }
}

#[derive(Deserialize)]
struct CocoResult {
    image_id: Value,
    category_id: Value,
    bbox: Vec<Value>,
    score: Value,
    file_name: Option<String>,
    category_name: Option<String>,
}

#[derive(Deserialize)]
struct DetectLine {
    image: PathBuf,
    detections: Vec<Found>,
}

#[derive(Deserialize)]
struct Found {
    class: String,
    score: f64,
    #[serde(rename = "box")]
    bounds: BoundingBox<f64>,
}

struct Reader<'a> {
    data: &'a Dataset,
    split: &'a Split,
    /// By id, or else by the image's stem; `None` for a name that several samples have.
    samples: HashMap<String, Option<usize>>,
    by_stem: HashMap<String, Option<usize>>,
    /// The first split that has each id.
    split_of: HashMap<&'a str, &'a str>,
    class_index: HashMap<String, usize>,
    results: Results,
}

impl<'a> Reader<'a> {
    fn new(data: &'a Dataset, split: &'a Split) -> Self {
        let by = |names: Vec<String>| {
            let mut index = HashMap::new();
            for (name, sample) in names.into_iter().zip(0..) {
                index.entry(name).and_modify(|known| *known = None).or_insert(Some(sample));
            }
            index
        };
        let by_stem = by(split.samples.iter().map(|sample| stem(sample.picture.path())).collect());
        let mut samples = by_stem.clone();
        samples.extend(by(split.samples.iter().map(|sample| sample.id.clone()).collect()));
        let class_index = data.classes.iter().cloned().zip(0..).collect();
        let results = Results { classes: data.classes.clone(), ..Results::default() };
        let ids =
            |split: &'a Split| split.samples.iter().map(|sample| (sample.id.as_str(), split.name.as_str()));
        let split_of = data.splits.iter().rev().flat_map(ids).collect();
        Self { data, split, samples, by_stem, split_of, class_index, results }
    }

    fn sample(&self, id: &str) -> Result<usize, String> {
        let as_file = Path::new(id);
        let known = self
            .samples
            .get(id)
            .or_else(|| self.by_stem.get(&stem(as_file)).filter(|_| files::is_image(as_file)));
        match (known, self.other_split(id)) {
            (Some(Some(index)), _) => Ok(*index),
            (Some(None), _) => Err(format!("several images of the split are called {}", quoted(id))),
            (None, Some(other)) => {
                Err(format!("the image {} is in the split {other}, not {}", quoted(id), self.split.name))
            }
            (None, None) => Err(format!("the split {} has no image {}", self.split.name, quoted(id))),
        }
    }

    /// The split that has an image which the scored one lacks.
    fn other_split(&self, id: &str) -> Option<&str> {
        self.split_of.get(id).copied().filter(|_| !self.samples.contains_key(id))
    }

    fn class(&mut self, name: &str) -> Result<usize, String> {
        if let Some(&index) = self.class_index.get(name) {
            return Ok(index);
        }
        let classes = &mut self.results.classes;
        let as_written = |own: &String| KittiLine::field(own).eq_ignore_ascii_case(name);
        let respelled = || match_names(&[name.to_owned()], &self.data.classes)[0];
        let index = classes.iter().position(as_written).or_else(respelled).unwrap_or(classes.len());
        if index == limits::CLASSES {
            return Err(format!("more classes than the limit of {}", limits::CLASSES));
        }
        classes.extend((index == classes.len()).then(|| name.to_owned()));
        self.class_index.insert(name.to_owned(), index);
        Ok(index)
    }

    fn push(
        &mut self,
        sample: usize,
        class: usize,
        score: f64,
        bounds: BoundingBox<f64>,
    ) -> Result<(), String> {
        self.results.detections.push(Detection { sample, class, score, bounds });
        if bounds.is_finite() { Ok(()) } else { Err("the box is not finite".into()) }
    }

    fn read_json(&mut self, path: &Path) -> Result<()> {
        let file = JsonFile::read(path, limits::COCO_BYTES)?;
        match file.values()?[..] {
            [] => Err(Error::file(path, "the file is empty; write [] for no detections")),
            [array] if array.get().starts_with('[') => self.read_coco(path, &file),
            ref lines => lines.iter().try_for_each(|raw| {
                self.read_detect_line(raw).map_err(|cause| Error::at(path, file.line_of(raw), cause))
            }),
        }
    }

    fn read_detect_line(&mut self, raw: &RawValue) -> Result<(), String> {
        let line: DetectLine = json::record(raw)
            .map_err(|cause| format!("neither COCO results nor a line of `detect --json`: {cause}"))?;
        let by_path =
            || self.split.samples.iter().position(|sample| sample.picture.path().ends_with(&line.image));
        let by_name = self.by_stem.get(&stem(&line.image)).copied().flatten();
        let sample = by_name.or_else(by_path).map_or_else(|| self.sample(&stem(&line.image)), Ok)?;
        line.detections.into_iter().try_for_each(|found| {
            let class = self.class(&found.class)?;
            self.push(sample, class, found.score, found.bounds)
        })
    }

    fn read_coco(&mut self, path: &Path, file: &JsonFile) -> Result<()> {
        let is_coco = self.data.format == Format::Coco;
        let number = |(index, sample): (usize, &Sample)| Some((sample.id.parse::<i64>().ok()?, index));
        let by_number: HashMap<_, _> = self.split.samples.iter().enumerate().filter_map(number).collect();
        // Each detection's category id, unless its record names the class.
        let mut categories = Vec::new();
        for (index, raw) in file.parse::<Vec<&RawValue>>()?.into_iter().enumerate() {
            let outcome = json::record(raw).and_then(|result: CocoResult| {
                let name =
                    result.file_name.filter(|_| !is_coco).map_or_else(|| json::key(&result.image_id), Ok)?;
                let sample = match result.image_id.as_i64().and_then(|id| by_number.get(&id)) {
                    // Frame `000012` is image 12 in any COCO copy of its set.
                    Some(&sample)
                        if !is_coco && !self.samples.contains_key(&name) && name.parse::<i64>().is_ok() =>
                    {
                        sample
                    }
                    _ => self.sample(&name)?,
                };
                let id = json::key(&result.category_id)?;
                let id = id
                    .parse::<i64>()
                    .map_err(|_| format!("category_id {} is not a whole number", quoted(&id)))?;
                let class =
                    result.category_name.filter(|_| !is_coco).map(|name| self.class(&name)).transpose()?;
                categories.push(class.is_none().then_some(id));
                self.push(
                    sample,
                    class.unwrap_or(0),
                    json::number(&result.score)?,
                    json::corner_and_size(&result.bbox)?,
                )
            });
            outcome
                .map_err(|cause| Error::at(path, file.line_of(raw), format!("result {index}: {cause}")))?;
        }

        let used: BTreeSet<_> = categories.iter().flatten().copied().collect();
        let class_of = self.classes_by_category(&used).map_err(|cause| Error::file(path, cause))?;
        let unknown: Vec<_> =
            used.iter().filter(|id| !class_of.contains_key(id)).take(20).map(i64::to_string).collect();
        if !unknown.is_empty() {
            self.results
                .notes
                .push(format!("left out detections of unknown category ids: {}", unknown.join(", ")));
        }
        let known = self.results.detections.iter().zip(categories).filter_map(|(found, id)| {
            Some(Detection {
                class: id.map_or(Some(found.class), |id| class_of.get(&id).copied())?,
                ..*found
            })
        });
        self.results.detections = known.collect();
        Ok(())
    }

    fn classes_by_category(&self, used: &BTreeSet<i64>) -> Result<HashMap<i64, usize>, String> {
        let count = self.data.classes.len();
        if self.data.format == Format::Coco {
            let own = self
                .split
                .category_ids
                .iter()
                .filter_map(|(&id, name)| Some((id, *self.class_index.get(name)?)));
            return Ok(self
                .split
                .category_id_of_each(&self.data.classes)
                .into_iter()
                .zip(0..)
                .chain(own)
                .collect());
        }
        // Other sets have no ids, and tools count their classes from 0 or from 1.
        let fits = |first: i64| used.iter().all(|id| (first..first + count as i64).contains(id));
        if !used.is_empty() && fits(0) == fits(1) {
            return Err(format!(
                "a {} set has no category ids, and these do not show whether its {count} classes count from 0 or \
                 from 1; give each result a category_name, or score against the COCO file that they were made for",
                self.data.format
            ));
        }
        Ok((i64::from(fits(1))..).zip(0..count).collect())
    }

    fn read_texts(&mut self, given: &Path, paths: &[&PathBuf]) -> Result<()> {
        let (mut first_for, mut elsewhere) = (HashMap::new(), Vec::new());
        for &path in paths {
            let name = stem(path);
            if self.other_split(&name).is_some() {
                elsewhere.push(name);
                continue;
            }
            let class = self.class_of_file(&name).filter(|_| !self.samples.contains_key(&name));
            if let Some(first) =
                first_for.insert((class.is_some(), class.clone().unwrap_or_else(|| name.clone())), path)
            {
                return Err(Error::file(
                    path,
                    format!("{} holds results for the same thing", first.display()),
                ));
            }
            for (number, line) in text::lines(&text::read(path, limits::COCO_BYTES)?) {
                let outcome = match &class {
                    Some(class) => self.read_voc_line(class, line),
                    None => self.read_image_line(&name, line),
                };
                outcome.map_err(|cause| Error::at(path, number, cause))?;
            }
        }
        let covered =
            first_for.keys().filter(|(is_class, name)| !is_class && self.samples.contains_key(name)).count();
        if let (Some(name), 0) = (elsewhere.first(), covered) {
            self.sample(name).map_err(|cause| Error::file(given, cause))?;
        }
        if !elsewhere.is_empty() {
            self.results
                .notes
                .push(format!("left out {} result files for images of other splits", elsewhere.len()));
        }
        if (1..self.split.samples.len()).contains(&covered) {
            let missing = self.split.samples.len() - covered;
            self.results
                .notes
                .push(format!("{missing} images have no result file, and count as having no detection"));
        }
        Ok(())
    }

    /// The class that a file such as `comp3_det_test_cat.txt`, `det_cat.txt` or `cat.txt` is named for.
    fn class_of_file(&self, name: &str) -> Option<String> {
        let after_prefix = name.split_once("_det_").and_then(|(_, rest)| Some(rest.split_once('_')?.1));
        let is_named = |class: &&String| match after_prefix {
            Some(rest) => rest == safe_name(class),
            None => name
                .strip_suffix(&safe_name(class))
                .is_some_and(|start| start.is_empty() || start.ends_with('_')),
        };
        let own = self.data.classes.iter().filter(is_named).max_by_key(|class| class.len());
        // The longest run of trailing words that is another spelling of a class.
        let suffixes = [name].into_iter().chain(name.match_indices('_').map(|(index, _)| &name[index + 1..]));
        let respelled = suffixes
            .filter(|_| after_prefix.is_none())
            .find_map(|suffix| match_names(&[suffix.to_owned()], &self.data.classes)[0])
            .map(|class| &self.data.classes[class]);
        own.or(respelled).map(String::as_str).or(after_prefix).map(str::to_owned)
    }

    fn read_voc_line(&mut self, class: &str, line: &str) -> Result<(), String> {
        let fields = text::fields(line);
        let [_, .., score, xmin, ymin, xmax, ymax] = fields[..] else {
            return Err(format!("{} fields, where a VOC result has 6", fields.len()));
        };
        let sample = self.sample(&fields[..fields.len() - 5].join(" "))?;
        let [xmin, ymin, xmax, ymax] = [xmin, ymin, xmax, ymax].map(text::number);
        let class = self.class(class)?;
        self.push(
            sample,
            class,
            text::number(score)?,
            BoundingBox::new(xmin? - 1.0, ymin? - 1.0, xmax?, ymax?),
        )
    }

    fn read_image_line(&mut self, id: &str, line: &str) -> Result<(), String> {
        let sample =
            self.sample(id).map_err(|cause| format!("the file is named for no class, and {cause}"))?;
        let fields = text::fields(line);
        if fields.len() != 6 {
            let KittiLine { name, object, score } = KittiLine::parse(line)?;
            let class = self.class(name)?;
            return self.push(
                sample,
                class,
                score.ok_or("the line has no score, its 16th field")?,
                object.bounds,
            );
        }
        let values = fields.into_iter().map(text::number).collect::<Result<Vec<_>, _>>()?;
        let class = (0..self.data.classes.len())
            .find(|&class| class as f64 == values[0])
            .ok_or("no class has this index")?;
        let (width, height) = (self.split.samples[sample].width, self.split.samples[sample].height);
        if width == 0 || values[1..5].iter().any(|&value| value > 2.0) {
            return Err("a YOLO result needs fractions of the image, and the image's size".into());
        }
        let bounds = BoundingBox::from_centre(values[1], values[2], values[3], values[4]);
        self.push(sample, class, values[5], bounds.scale(width.into(), height.into()))
    }
}
