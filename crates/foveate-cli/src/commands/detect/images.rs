//! `foveate detect` on images and directories.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use foveate::json::{Detections, Object};
use foveate::video::has_video_extension;
use foveate::{Detector, Drafts, Found, Picture};
use foveate_data::{Format, files, list_pictures, tag_drawing};
use rayon::prelude::*;

use super::{Args, format_count};
use crate::output::{self, display_path, fail, find_unused_path, note, print_stdout, progress_bar, table};

const JPEG_QUALITY: u8 = 90;

/// An image, and its path under its input directory.
struct Job {
    image: PathBuf,
    name: PathBuf,
}

impl AsRef<Path> for Job {
    fn as_ref(&self) -> &Path {
        &self.image
    }
}

impl Args {
    /// Lists what is in each image, and draws it under `out`.
    pub(super) fn detect_images(
        &self,
        detector: &mut Detector,
        inputs: &[&Path],
        out: Option<&Path>,
    ) -> Result<()> {
        let mut jobs = list_jobs(inputs);
        let Some(out) = out else { return self.list(detector, &jobs, |_, _| ()) };
        let mut taken = HashSet::new();
        jobs.iter_mut()
            .for_each(|job| job.name = find_unused_path(&drawing_path(out.join(&job.name)), &mut taken));

        let classes = detector.model().classes.clone();
        let (bar, mut drawn) = (progress_bar(jobs.len() as u64), 0);
        detector.detect_files_with_pictures(&jobs, |jobs, results| {
            let draw = |(job, result): (&Job, foveate::Result<(Found, Picture)>)| {
                result.map(|(found, image)| (save(&found.draw(image, &classes), &job.name), found))
            };
            let results: Vec<_> = (jobs, results).into_par_iter().map(draw).collect();
            bar.inc(jobs.len() as u64);
            bar.suspend(|| {
                jobs.iter().zip(results).try_for_each(|(job, result)| {
                    let Ok((saved, found)) = result.map_err(fail) else { return Ok(()) };
                    drawn += u64::from(saved.map_err(fail).is_ok());
                    self.print(&job.image, &found, &classes)
                })
            })
        })?;
        drop(bar);
        if drawn > 0 {
            self.print_summary(format!("Drew {} in {}", format_count(drawn, "image"), display_path(out)))?;
        }
        Ok(())
    }

    /// Lists what is in each image, and makes a dataset of it in `out`.
    pub(super) fn draft_labels(
        &self,
        detector: &mut Detector,
        inputs: &[&Path],
        out: &Path,
        format: Format,
    ) -> Result<()> {
        let mut drafts = Drafts::new(out, format, &detector.model().classes)?;
        self.list(detector, &list_jobs(inputs), |image, found| drafts.add(image, found))?;
        let (images, boxes) = drafts.counts();
        if images == 0 {
            return Ok(());
        }
        drafts.write()?.iter().for_each(|loss| note(format_args!("warning: in {format}, {loss}")));
        let (images, boxes) = (format_count(images as u64, "image"), format_count(boxes as u64, "box"));
        self.print_summary(format!(
            "Wrote model-labelled {format} drafts of {images} ({boxes}) to {}; correct them before training",
            display_path(out)
        ))
    }

    fn list(
        &self,
        detector: &mut Detector,
        jobs: &[Job],
        mut keep: impl FnMut(&Path, &Found) + Send,
    ) -> Result<()> {
        let (classes, bar) = (detector.model().classes.clone(), progress_bar(jobs.len() as u64));
        detector.detect_files(jobs, |jobs, results| {
            bar.inc(jobs.len() as u64);
            bar.suspend(|| {
                jobs.iter().zip(results).try_for_each(|(job, result)| {
                    let Ok(found) = result.map_err(fail) else { return Ok(()) };
                    keep(&job.image, &found);
                    self.print(&job.image, &found, &classes)
                })
            })
        })
    }

    fn print(&self, path: &Path, found: &Found, classes: &[String]) -> Result<()> {
        let image = path.to_string_lossy();
        let line = Detections::new(&image, found, &[], classes);
        if self.json {
            return output::json(&line);
        }
        let heading = format!("{} ({}x{})", display_path(path), line.width, line.height);
        if line.detections.is_empty() {
            return Ok(print_stdout(format_args!("{heading}: nothing found"))?);
        }
        let mut rows = vec![["  class", "score", "x1", "y1", "x2", "y2"].map(String::from).to_vec()];
        rows.extend(line.detections.iter().map(|Object { class, score, r#box, .. }| {
            [format!("  {class}"), format!("{score:.2}")]
                .into_iter()
                .chain(r#box.map(|edge| format!("{edge:.0}")))
                .collect()
        }));
        Ok(print_stdout(format_args!("{heading}\n{}", table(&rows, 1)))?)
    }
}

/// Every image among the inputs. Finding none is a failure.
fn list_jobs(inputs: &[&Path]) -> Vec<Job> {
    let mut jobs = Vec::new();
    for input in inputs {
        let mut images =
            list_pictures([input]).into_iter().filter_map(|found| found.map_err(fail).ok()).collect();
        Drafts::remove_copies(&mut images);
        for image in images {
            let inside = image.strip_prefix(input).ok().filter(|inside| inside.file_name().is_some());
            let name = inside.unwrap_or(image.file_name().unwrap_or_default().as_ref()).to_owned();
            jobs.push(Job { image, name });
        }
    }
    if jobs.is_empty() && !inputs.is_empty() && !output::has_failed() {
        let has_video = inputs
            .iter()
            .flat_map(|input| files::walk(input))
            .flatten()
            .any(|file| has_video_extension(&file));
        let names: Vec<_> = inputs.iter().map(|path| display_path(path)).collect();
        let hint = if has_video { "; a video is read only if it is named itself" } else { "" };
        fail(format_args!("no image in {}{hint}", names.join(", ")));
    }
    jobs
}

/// `requested` as a PNG or JPEG file's path.
fn drawing_path(requested: PathBuf) -> PathBuf {
    let is_kept = ["png", "jpg", "jpeg"].iter().any(|extension| files::has_extension(&requested, extension));
    if is_kept { requested } else { requested.with_extension("jpg") }
}

fn save(drawing: &Picture, target: &Path) -> foveate_data::Result<()> {
    let bytes =
        if files::has_extension(target, "png") { drawing.to_png() } else { drawing.to_jpeg(JPEG_QUALITY) };
    files::write_new(target, &tag_drawing(bytes.map_err(|cause| foveate_data::Error::file(target, cause))?))
}
