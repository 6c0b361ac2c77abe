//! What all devices of a process share: the GPU, its context, the libraries and the compiled kernels.

use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};
use std::thread;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use foveate_engine::{Error, Result};

use crate::card::Card;
use crate::cudnn;
use crate::driver::{Function, check, driver_version, get_driver, query};
use crate::libraries::Library;
use crate::nvrtc::Compiler;
use crate::plan::call::Variant;

/// What this machine has of the things that the back end needs, or why it lacks each.
#[derive(Debug, Clone)]
pub struct SystemProbe {
    /// The newest CUDA that the driver runs, as major and minor version.
    pub driver: Result<(u32, u32)>,
    /// The GPU.
    pub card: Result<Card>,
    /// The compiler of kernels.
    pub nvrtc: Result<Library>,
    /// The library of convolutions.
    pub cudnn: Result<Library>,
}

/// The newest major version of CUDA that is supported.
pub const NEWEST_CUDA: u32 = 13;

static GPU_INDEX: AtomicUsize = AtomicUsize::new(0);

/// Gives this process the GPU at `index`, counted round and round those that the driver shows. It has no effect
/// once a GPU is open.
pub fn select_gpu(index: usize) {
    GPU_INDEX.store(index, Ordering::Relaxed);
}

/// The GPU that would be used, whether or not the libraries for it are there.
pub fn card() -> Result<Card> {
    driver_version().and_then(|_| own_device()).map(|(card, _)| card)
}

/// Looks for everything, whatever else is missing.
pub fn probe_system() -> SystemProbe {
    let (driver, card) = (driver_version(), card());
    let cuda = library_version(driver.clone().ok(), card.as_ref().ok());
    let nvrtc = Compiler::load(cuda).map(|compiler| compiler.library);
    let cudnn = cudnn::load(cuda, card.as_ref().ok());
    SystemProbe { driver, card, nvrtc, cudnn }
}

/// The major version of CUDA whose libraries suit the machine.
pub fn library_version(driver: Option<(u32, u32)>, card: Option<&Card>) -> u32 {
    let newest = if card.is_some_and(Card::is_before_turing) { 12 } else { NEWEST_CUDA };
    driver.map_or(newest, |(major, _)| major.min(newest))
}

fn own_device() -> Result<(Card, sys::CUdevice)> {
    let doing = "starting";
    // SAFETY: the results are numbers, and the name's last byte stays zero.
    unsafe {
        match get_driver().cuInit(0) {
            status if status == CUresult::CUDA_ERROR_NO_DEVICE as u32 => {
                return Err(Error::Device("the NVIDIA driver shows no GPU".into()));
            }
            result => check(result, doing)?,
        }
        let count = query(doing, |count| get_driver().cuDeviceGetCount(count))?.max(1) as usize;
        let device = query(doing, |device| {
            get_driver().cuDeviceGet(device, (GPU_INDEX.load(Ordering::Relaxed) % count) as i32)
        })?;
        let get =
            |attribute| query(doing, |value| get_driver().cuDeviceGetAttribute(value, attribute, device));
        let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let mut name = [0; 256];
        check(get_driver().cuDeviceGetName(name.as_mut_ptr(), 255, device), doing)?;
        let card = Card {
            name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into(),
            capability: (major * 10 + minor) as u32,
            memory: query(doing, |bytes| get_driver().cuDeviceTotalMem_v2(bytes, device))?,
            multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        };
        Ok((card, device))
    }
}

pub struct Gpu {
    pub card: Card,
    pub cudnn: Library,
    /// Whether a kernel of a graph can start before those that it follows are done.
    pub starts_early: bool,
    /// The bytes that were free before this process took any.
    pub free_memory: usize,
    context: Context,
    compiler: Compiler,
    functions: Mutex<HashMap<Variant, Arc<OnceLock<Result<Function>>>>>,
}

struct Context(sys::CUcontext);

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Gpu {
    pub fn get() -> Result<&'static Self> {
        static GPU: LazyLock<Result<Gpu>> = LazyLock::new(Gpu::open);
        GPU.as_ref().map_err(Error::clone)
    }

    fn open() -> Result<Self> {
        let driver = driver_version()?;
        let (card, device) = own_device()?;
        let cuda = library_version(Some(driver), Some(&card));
        let compiler = Compiler::load(cuda)?;
        let cudnn = cudnn::load(cuda, Some(&card))?;
        // SAFETY: the result is a handle, which is never released.
        let context =
            unsafe { query("starting", |context| get_driver().cuDevicePrimaryCtxRetain(context, device)) }?;
        let mut total = 0;
        // SAFETY: the context is never released, and the results are numbers.
        let free_memory = unsafe {
            check(get_driver().cuCtxSetCurrent(context), "starting")?;
            query("starting", |free| get_driver().cuMemGetInfo_v2(free, &mut total))?
        };
        let context = Context(context);
        // Kernels wait for their inputs themselves only if they were compiled for 9.0 or later, which every
        // supported NVRTC knows.
        let starts_early = card.capability >= 90 && driver >= (12, 3);
        Ok(Self { card, cudnn, starts_early, free_memory, context, compiler, functions: Mutex::default() })
    }

    /// Lets this thread call the driver.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context is never released.
        check(unsafe { get_driver().cuCtxSetCurrent(self.context.0) }, "starting")
    }

    /// Compiles those of these kernels that are new, on all cores. The threads are its own: callers wait on
    /// locks, which would stall a shared pool.
    pub fn compile<'a>(&self, variants: impl Iterator<Item = &'a Variant>) {
        let new: HashSet<_> = variants.filter(|variant| self.slot(variant).get().is_none()).collect();
        let threads = thread::available_parallelism().map_or(1, usize::from).min(new.len());
        let (new, next) = (Vec::from_iter(new), AtomicUsize::new(0));
        thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| {
                    while let Some(variant) = new.get(next.fetch_add(1, Ordering::Relaxed)) {
                        // A failure is kept for whoever launches the kernel.
                        self.function(variant).ok();
                    }
                });
            }
        });
    }

    fn slot(&self, variant: &Variant) -> Arc<OnceLock<Result<Function>>> {
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        functions.entry(variant.clone()).or_default().clone()
    }

    /// A kernel, which the first thread to ask compiles.
    pub fn function(&self, variant: &Variant) -> Result<Function> {
        let load = || {
            let image = self.compiler.cached(&variant.source(), self.card.capability)?;
            self.enter()?;
            Function::load(&image, variant.family.code().0)
        };
        self.slot(variant).get_or_init(load).clone()
    }
}
