//! A run's directory, which one process holds at a time.

use std::fs;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use foveate_data::write_atomic;

use super::base_model::KEPT_FILE;
use crate::config::training::Settings;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::model::data_record::{DataRecord, SPLIT_FILE};
use crate::model::file::MODEL_FILE;
use crate::report::summary::Epoch;

/// The file in a run's directory that it resumes from.
pub const CHECKPOINT_FILE: &str = "checkpoint.safetensors";
/// The file in a run's directory that records its settings.
pub const CONFIG_FILE: &str = "config.toml";
/// The file in a run's directory with a row for each epoch.
pub const METRICS_FILE: &str = "metrics.csv";
/// The page in a run's directory that tells how it went.
pub const REPORT_FILE: &str = "report.html";
const LOCK_FILE: &str = ".lock";

/// A locked directory. The system frees the lock when the process ends, however it ends.
pub(crate) struct RunDirectory {
    pub path: PathBuf,
    _lock: File,
}

impl RunDirectory {
    /// Locks a directory, which is made if it is missing. On a file system that has no locks it stays unlocked.
    pub fn lock(path: &Path) -> Result<Self> {
        // Windows locks only a file that is open for reading or writing, which appending is not.
        let open = || File::options().create(true).truncate(false).write(true).open(path.join(LOCK_FILE));
        let lock =
            fs::create_dir_all(path).and_then(|()| open()).map_err(|cause| Error::file(path, cause))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Error::file(path, "another run is using this directory")),
            // Lustre, and NFS without its lock daemon, fail with ENOSYS, EOPNOTSUPP or ENOLCK.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(Self { path: path.into(), _lock: lock }),
        }
    }

    /// Fails if a new run would replace a file in the directory.
    pub(super) fn check_unused(path: &Path) -> Result<()> {
        let files =
            [CHECKPOINT_FILE, MODEL_FILE, CONFIG_FILE, METRICS_FILE, REPORT_FILE, KEPT_FILE, SPLIT_FILE];
        match files.into_iter().find(|name| path.join(name).symlink_metadata().is_ok()) {
            Some(CHECKPOINT_FILE) => {
                Err(Error::file(path, "holds a run already; --resume it, or name another --out"))
            }
            Some(name) => Err(Error::file(path, format!("holds a {name} already; name another --out"))),
            None => Ok(()),
        }
    }

    /// Removes the halves of files that a killed run was writing.
    pub(super) fn sweep(&self) {
        for entry in self.path.read_dir().into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(b".foveate-") {
                // One that stays only takes up room.
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// Writes the settings, unless the file has them already.
    pub(super) fn write_config(&self, settings: &Settings, device: &str) -> Result<()> {
        let path = self.path.join(CONFIG_FILE);
        if Settings::read(&path).is_ok_and(|stored| stored == *settings) {
            return Ok(());
        }
        Ok(write_atomic(path, format!("# Every setting of this run, on {device}.\n{}", settings.to_toml()?))?)
    }

    pub(super) fn write_record(&self, record: &DataRecord) -> Result<()> {
        Ok(write_atomic(self.path.join(SPLIT_FILE), serde_json::to_vec(record).map_err(Error::invalid)?)?)
    }

    pub(super) fn write_metrics(&self, model: &Model, history: &[Epoch]) -> Result<()> {
        let parts: String = model.head.loss_names().iter().map(|name| format!(",{name}_loss")).collect();
        let watched = model.metric_names();
        let metrics: String = watched.iter().map(|name| format!(",{name}")).collect();
        let mut text = format!("epoch,step,seconds,rate,loss{parts}{metrics},val_map\n");
        for Epoch { number, step, seconds, rate, losses, metrics, map } in history {
            let parts: String = losses.iter().chain(metrics).map(|part| format!(",{part:.6}")).collect();
            // The epochs before a refinement head have no metrics.
            let parts = parts + &",".repeat(watched.len().saturating_sub(metrics.len()));
            let (total, map) =
                (losses.iter().sum::<f64>(), map.map(|map| format!("{map:.6}")).unwrap_or_default());
            text += &format!("{number},{step},{seconds:.2},{rate:.3e},{total:.6}{parts},{map}\n");
        }
        Ok(write_atomic(self.path.join(METRICS_FILE), text)?)
    }
}
