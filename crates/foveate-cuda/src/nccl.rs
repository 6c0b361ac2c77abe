//! Summing gradients over the GPUs of several processes, with NCCL.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use cudarc::driver::sys::CUstream;
use foveate_engine::{Error, Result};

use crate::driver::{Stream, driver_version, exclusive};
use crate::gpu::{self, Gpu};
use crate::libraries::LibraryRequest;

/// `ncclFloat32` and `ncclSum`.
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

/// `ncclUniqueId`, which is passed by value.
#[repr(C)]
#[derive(Clone, Copy)]
struct Id([u8; 128]);

type Communicator = *mut c_void;

/// NCCL's functions. They are bound here because `cudarc` does not look in pip's directories.
struct Functions {
    get_unique_id: unsafe extern "C" fn(*mut Id) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Communicator, c_int, Id, c_int) -> c_int,
    all_reduce: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        c_int,
        c_int,
        Communicator,
        CUstream,
    ) -> c_int,
    abort: unsafe extern "C" fn(Communicator) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Functions {
    fn get() -> Result<&'static Self> {
        static FUNCTIONS: LazyLock<Result<Functions>> = LazyLock::new(Functions::load);
        FUNCTIONS.as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let cuda = gpu::library_version(driver_version().ok(), gpu::card().ok().as_ref());
        let (library, _) = LibraryRequest::nccl(cuda).load()?;
        let unusable = |error| Error::Device(format!("NCCL is unusable: {error}"));
        // SAFETY: the fields have the signatures of `nccl.h`, and the library is never unloaded.
        unsafe {
            Ok(Self {
                get_unique_id: *library.get("ncclGetUniqueId").map_err(unusable)?,
                init_rank: *library.get("ncclCommInitRank").map_err(unusable)?,
                all_reduce: *library.get("ncclAllReduce").map_err(unusable)?,
                abort: *library.get("ncclCommAbort").map_err(unusable)?,
                error_string: *library.get("ncclGetErrorString").map_err(unusable)?,
            })
        }
    }

    fn check(&self, result: c_int, doing: &str) -> Result<()> {
        if result == 0 {
            return Ok(());
        }
        // SAFETY: NCCL gives a static string for any code.
        let text = unsafe { CStr::from_ptr((self.error_string)(result)) }.to_string_lossy();
        Err(Error::Device(format!("NCCL failed while {doing}: {text}")))
    }
}

/// This process's rank in a group of GPUs, one to each rank.
pub struct Nccl {
    functions: &'static Functions,
    communicator: Communicator,
}

// SAFETY: any thread may use a communicator, one at a time.
unsafe impl Send for Nccl {}

impl Nccl {
    /// Loads NCCL. For rank 0 it gives the bytes that every rank must [`join`](Self::join) with, and otherwise none.
    pub fn new_id(rank: usize) -> Result<Vec<u8>> {
        let (functions, mut id) = (Functions::get()?, Id([0; 128]));
        if rank != 0 {
            return Ok(Vec::new());
        }
        Gpu::get()?.enter()?;
        // SAFETY: it writes one id.
        functions.check(unsafe { (functions.get_unique_id)(&mut id) }, "starting")?;
        Ok(id.0.into())
    }

    /// Waits until all of `size` ranks have joined. It fails if two of them have the same GPU.
    pub fn join(id: &[u8], rank: usize, size: usize) -> Result<Self> {
        let id = id.try_into().map(Id).map_err(|_| Error::Device("not an id of NCCL's".into()))?;
        let (functions, mut communicator) = (Functions::get()?, ptr::null_mut());
        // NCCL takes the GPU of the current context, and allocates on it.
        Gpu::get()?.enter()?;
        let _lock = exclusive();
        // SAFETY: it writes one handle, and checks the numbers.
        let result = unsafe { (functions.init_rank)(&mut communicator, size as c_int, id, rank as c_int) };
        functions.check(result, "joining the ranks").map(|()| Self { functions, communicator })
    }

    /// Puts a sum over the ranks, in place, on a stream.
    ///
    /// # Safety
    /// `address` must hold `count` floats of this GPU's memory until the stream is done.
    pub(crate) unsafe fn sum(&mut self, address: u64, count: usize, stream: &Stream) -> Result<()> {
        let (values, all_reduce) = (address as *mut c_void, self.functions.all_reduce);
        // SAFETY: the caller's promise. Equal pointers ask for a sum in place.
        let result = unsafe { all_reduce(values, values, count, FLOAT32, SUM, self.communicator, stream.0) };
        self.functions.check(result, "summing gradients")
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        let _lock = exclusive();
        // SAFETY: each sum was waited for, and the handle is not used again. Unlike destroying, aborting does not
        // wait for ranks that may be lost.
        unsafe { (self.functions.abort)(self.communicator) };
    }
}
