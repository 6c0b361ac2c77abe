//! Finding NVIDIA's libraries: the system's, or those of its pip packages.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, OnceLock};

use foveate_engine::{Error, Result};

/// Names directories to search before all others: those of the libraries, or Python's `site-packages`.
pub const LIBRARY_PATH_VARIABLE: &str = "FOVEATE_CUDA_PATH";

/// A library that was found.
#[derive(Debug, Clone, PartialEq)]
pub struct Library {
    /// Its file, or just that file's name if the system's loader found it.
    pub path: PathBuf,
    /// Its version, with dots.
    pub version: String,
}

/// A library to look for.
pub struct LibraryRequest {
    pub name: &'static str,
    /// The files that would do, the best first.
    pub files: Vec<String>,
    /// The pip package that has it.
    pub package: &'static str,
    /// The prefix and suffix of each file that it loads by name at run time, which the system's loader does not
    /// find in pip's directories.
    pub dependencies: &'static [(&'static str, &'static str)],
}

impl LibraryRequest {
    /// The NVRTC for a driver of this major version of CUDA, which cannot load what a newer one compiles.
    pub fn nvrtc(cuda: u32) -> Self {
        let file = |major| {
            if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
        };
        let package = if cuda >= 13 { "\"nvidia-cuda-nvrtc==13.*\"" } else { "nvidia-cuda-nvrtc-cu12" };
        let dependencies = &[("libnvrtc-builtins.so.", ""), ("nvrtc-builtins64_", ".dll")];
        Self { name: "NVRTC", files: (12..=cuda).rev().map(file).collect(), package, dependencies }
    }

    pub fn cudnn(cuda: u32, is_before_turing: bool) -> Self {
        let file = if cfg!(windows) { "cudnn64_9.dll" } else { "libcudnn.so.9" };
        let package = match cuda {
            _ if is_before_turing => "\"nvidia-cudnn-cu12==9.10.*\"",
            13.. => "nvidia-cudnn-cu13",
            _ => "nvidia-cudnn-cu12",
        };
        // On Linux, cuDNN finds these through its RUNPATH.
        let dependencies = &[("cublasLt64_", ".dll"), ("cudnn_", "64_9.dll")];
        Self { name: "cuDNN", files: vec![file.into()], package, dependencies }
    }

    pub fn nccl(cuda: u32) -> Self {
        let package = if cuda >= 13 { "nvidia-nccl-cu13" } else { "nvidia-nccl-cu12" };
        Self { name: "NCCL", files: vec!["libnccl.so.2".into()], package, dependencies: &[] }
    }

    /// Loads the first match: in the directories that the user named, of the system, and then of Python.
    pub fn load(&self) -> Result<(&'static libloading::Library, PathBuf)> {
        let named = env::var_os(LIBRARY_PATH_VARIABLE)
            .into_iter()
            .flat_map(|paths| env::split_paths(&paths).collect::<Vec<_>>());
        let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
        let toolkits = toolkits.map(PathBuf::from).chain(["/usr/local/cuda".into()]);
        let python = std::iter::once(&PYTHON_PATH).flat_map(|paths| paths.iter().cloned());
        let system = self.files.iter().map(PathBuf::from);
        let mut candidates = self.under(named).chain(system).chain(self.under(toolkits.chain(python)));
        let (library, path) =
            candidates.find_map(|path| Some((open(&path)?, path))).ok_or_else(|| self.missing())?;
        for dependency in self.find_dependencies(&path) {
            open(dependency);
        }
        Ok((library, path))
    }

    /// The files to preload for the library at `path`: those in its directory, and in pip's cuBLAS packages.
    pub fn find_dependencies(&self, path: &Path) -> Vec<PathBuf> {
        let Some(directory) = path.parent().filter(|directory| directory.is_absolute()) else {
            return Vec::new();
        };
        let namespace = directory.ancestors().take(4).find(|ancestor| ancestor.ends_with("nvidia"));
        let cublas = namespace
            .into_iter()
            .flat_map(|root| ["cublas/bin", "cu13/bin/x86_64"].map(|own| root.join(own)));
        let is_dependency = |name: &str| {
            self.dependencies
                .iter()
                .any(|(prefix, suffix)| name.starts_with(prefix) && name.ends_with(suffix))
        };
        (cublas.chain([directory.into()]).flat_map(|directory| directory.read_dir()).flatten().flatten())
            .filter(|entry| entry.file_name().to_str().is_some_and(is_dependency))
            .map(|entry| entry.path())
            .collect()
    }

    /// The matching files under these directories. A relative directory would let the working directory supply code.
    pub fn under(&self, roots: impl Iterator<Item = PathBuf>) -> impl Iterator<Item = PathBuf> {
        let packages = ["", "nvidia/cu13", "nvidia/cuda_nvrtc", "nvidia/cudnn", "nvidia/nccl", "torch"];
        (roots.filter(|root| root.is_absolute()))
            .flat_map(move |root| packages.map(|package| root.join(package)))
            .flat_map(|package| {
                ["", "lib", "lib64", "bin", "bin/x86_64"].map(|directory| package.join(directory))
            })
            .flat_map(|directory| self.files.iter().map(move |file| directory.join(file)))
            .filter(|path| path.is_file())
    }

    pub fn missing(&self) -> Error {
        let Self { name, package, files, .. } = self;
        let files = files.join(" or ");
        Error::Device(format!(
            "{name} ({files}) was not found: install it with `pip install {package}`, or name its directory in {LIBRARY_PATH_VARIABLE}"
        ))
    }
}

/// Loads a library for good: NVIDIA's cannot be unloaded safely.
pub fn open(path: impl AsRef<Path>) -> Option<&'static libloading::Library> {
    let path = path.as_ref();
    #[cfg(windows)]
    if path.is_absolute() {
        use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};
        // The flag resolves the DLL's imports in its own directory. It needs backslashes, which `absolute` gives.
        let path = std::path::absolute(path).ok()?;
        // SAFETY: as below.
        let library =
            unsafe { Library::load_with_flags(path.as_os_str(), LOAD_WITH_ALTERED_SEARCH_PATH) }.ok()?;
        return Some(Box::leak(Box::new(library.into())));
    }
    // SAFETY: the file is one of NVIDIA's, whose initialisers ask nothing of the process.
    let library = unsafe { libloading::Library::new(path.as_os_str()) }.ok()?;
    Some(Box::leak(Box::new(library)))
}

static HOST_PYTHON_PATH: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Gives the `sys.path` of the Python that this process is, before any GPU is opened. A notebook's kernel is
/// often not the Python on the `PATH`.
pub fn set_python_path(directories: Vec<PathBuf>) {
    HOST_PYTHON_PATH.get_or_init(|| directories);
}

/// Where this process's Python, or else the first on the `PATH`, finds its packages.
static PYTHON_PATH: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    if let Some(directories) = HOST_PYTHON_PATH.get() {
        return directories.clone();
    }
    let ask = |python| {
        let script = "import sys; sys.stdout.buffer.write('\\n'.join(sys.path).encode())";
        let output = Command::new(python).args(["-c", script]).output().ok()?;
        output
            .status
            .success()
            .then(|| String::from_utf8_lossy(&output.stdout).lines().map(PathBuf::from).collect())
    };
    ["python3", "python"].into_iter().find_map(ask).unwrap_or_default()
});
