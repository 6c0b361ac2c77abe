//! Compiling kernels with NVRTC, and keeping the results on disk.

use std::ffi::{CString, c_char, c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, ptr};

use foveate_engine::{Error, Result};

use crate::libraries::{Library, LibraryRequest};

type Program = *mut c_void;
type Text = *const c_char;
type Create = unsafe extern "C" fn(*mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int;

/// NVRTC. It is bound here because `cudarc` cannot be told which of several versions to load.
pub struct Compiler {
    symbols: &'static libloading::Library,
    pub library: Library,
    /// The compute capabilities that it knows, as 90 for 9.0.
    known: Vec<c_int>,
}

impl Compiler {
    /// Finds the one for a driver of this major version of CUDA.
    pub fn load(cuda: u32) -> Result<Self> {
        let (symbols, path) = LibraryRequest::nvrtc(cuda).load()?;
        let library = Library { path, version: String::new() };
        let mut compiler = Self { symbols, library, known: Vec::new() };
        let (mut major, mut minor, mut count) = (0, 0, 0);
        type Fill = unsafe extern "C" fn(*mut c_int) -> c_int;
        // SAFETY: the signatures are those of `nvrtc.h`, and the list has the length that NVRTC asked for.
        unsafe {
            compiler.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("Version")?(
                &mut major, &mut minor,
            );
            compiler.get::<Fill>("GetNumSupportedArchs")?(&mut count);
            compiler.known = vec![0; count as usize];
            compiler.get::<Fill>("GetSupportedArchs")?(compiler.known.as_mut_ptr());
        }
        compiler.library.version = format!("{major}.{minor}");
        Ok(compiler)
    }

    /// # Safety
    /// `F` must be the type of the function `nvrtc{name}`.
    unsafe fn get<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller gives the type, and the library is never unloaded.
        let symbol = unsafe { self.symbols.get::<F>(format!("nvrtc{name}")) };
        symbol.map(|symbol| *symbol).map_err(|error| Error::Device(format!("NVRTC is unusable: {error}")))
    }

    /// A module for a GPU of this compute capability, from the cache if it is there.
    pub fn cached(&self, source: &str, capability: u32) -> Result<Vec<u8>> {
        let Some(directory) = cache_directory() else { return self.compile(source, capability) };
        let path = directory.join(format!("{:016x}", hash((source, capability, &self.library.version))));
        if let Some(image) = read_sealed(&path) {
            return Ok(image);
        }
        let image = self.compile(source, capability)?;
        // A cache that cannot be written only costs time.
        write_sealed(&path, &image).ok();
        Ok(image)
    }

    /// Machine code or, for a GPU newer than this NVRTC, PTX for the driver to finish.
    pub fn compile(&self, source: &str, capability: u32) -> Result<Vec<u8>> {
        let version = &self.library.version;
        let known = self.known.iter().map(|&known| known as u32).filter(|&known| known <= capability).max();
        let (architecture, result) = match known {
            Some(known) if known == capability => (format!("-arch=sm_{known}"), "CUBIN"),
            Some(known) => (format!("-arch=compute_{known}"), "PTX"),
            None => {
                let advice = "install an older one with `pip install nvidia-cuda-nvrtc-cu12`";
                return Err(Error::Device(format!("NVRTC {version} no longer knows this GPU: {advice}")));
            }
        };
        let [source, architecture] =
            [source, &architecture].map(|text| CString::new(text).expect("code has no NUL"));
        let options =
            [architecture.as_ptr(), c"-std=c++17".as_ptr(), c"-default-device".as_ptr(), c"-w".as_ptr()];
        let mut program = ptr::null_mut();
        // SAFETY: the signatures are those of `nvrtc.h`, the strings outlive the calls, and the program is
        // destroyed after its last use.
        unsafe {
            let compile =
                self.get::<unsafe extern "C" fn(Program, c_int, *const Text) -> c_int>("CompileProgram")?;
            let destroy = self.get::<unsafe extern "C" fn(*mut Program) -> c_int>("DestroyProgram")?;
            let create = self.get::<Create>("CreateProgram")?;
            create(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, ptr::null(), ptr::null());
            let status = compile(program, options.len() as c_int, options.as_ptr());
            let bytes = self.result(program, if status == 0 { result } else { "ProgramLog" });
            destroy(&mut program);
            if status == 0 {
                return bytes;
            }
            let log = String::from_utf8_lossy(&bytes?).split_whitespace().collect::<Vec<_>>().join(" ");
            Err(Error::Device(format!(
                "NVRTC {version} could not compile a kernel: {}",
                log.trim_end_matches('\0')
            )))
        }
    }

    /// # Safety
    /// `program` must be NVRTC's, and `part` one of its results.
    unsafe fn result(&self, program: Program, part: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: all results are fetched by such a pair, and the buffer has the size that NVRTC asked for.
        unsafe {
            self.get::<unsafe extern "C" fn(Program, *mut usize) -> c_int>(&format!("Get{part}Size"))?(
                program, &mut size,
            );
            let mut bytes = vec![0; size];
            self.get::<unsafe extern "C" fn(Program, *mut u8) -> c_int>(&format!("Get{part}"))?(
                program,
                bytes.as_mut_ptr(),
            );
            Ok(bytes)
        }
    }
}

fn cache_directory() -> Option<PathBuf> {
    let named = ["XDG_CACHE_HOME", "LOCALAPPDATA"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let root =
        named.chain(env::home_dir().map(|home| home.join(".cache"))).find(|root| root.is_absolute())?;
    Some(root.join("foveate").join("kernels"))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Writes bytes atomically, and their hash after them: a damaged module could crash the driver.
pub fn write_sealed(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(&[bytes, &hash(bytes).to_le_bytes()].concat())?;
    file.persist(path)?;
    Ok(())
}

pub fn read_sealed(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (bytes, seal) = file.split_last_chunk()?;
    (hash(bytes).to_le_bytes() == *seal).then(|| bytes.to_vec())
}
