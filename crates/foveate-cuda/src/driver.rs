//! Owned forms of the driver's objects. The GPU's context must be current on the thread that uses them.

use std::ffi::{CStr, CString, c_void};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUresult};
use foveate_engine::{Error, Result};

use crate::bindings::{DriverFunctions, DriverVersionFunction, Status};
use crate::libraries;

const OUT_OF_MEMORY: Status = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status;

/// The versioned name: `libcuda.so` may be the toolkit's link-time stub.
const DRIVER_FILE: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// The driver's functions, and the major and minor version of the newest CUDA that it runs.
static DRIVER: LazyLock<Result<(DriverFunctions, (u32, u32))>> = LazyLock::new(|| {
    let library = libraries::open(DRIVER_FILE).ok_or_else(no_driver)?;
    let mut version = 0;
    // SAFETY: the signature is that of `cuda.h`, and the call writes one integer.
    let status = unsafe { DriverVersionFunction::bind(library)?.cuDriverGetVersion(&mut version) };
    if status != 0 {
        return Err(Error::Device(format!("the NVIDIA driver reports no version (CUDA error {status})")));
    }
    let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
    if major < 12 {
        let advice = "install version 525 or newer";
        return Err(Error::Device(format!("the NVIDIA driver runs only CUDA {major}.{minor}: {advice}")));
    }
    // SAFETY: the signatures are those of `cuda.h`.
    Ok((unsafe { DriverFunctions::bind(library) }?, (major, minor)))
});

pub fn no_driver() -> Error {
    Error::Device(format!("the NVIDIA driver ({DRIVER_FILE}) was not found: install it, or use --device cpu"))
}

/// Loads the driver, and returns the newest CUDA version that it runs.
pub fn driver_version() -> Result<(u32, u32)> {
    DRIVER.as_ref().map(|(_, version)| *version).map_err(Error::clone)
}

/// # Panics
/// If [`driver_version`] fails.
pub fn get_driver() -> &'static DriverFunctions {
    &DRIVER.as_ref().expect("the driver is loaded before it is called").0
}

pub fn check(result: Status, doing: &str) -> Result<()> {
    if result == 0 {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver gives a static string, or leaves the pointer null.
    let text = unsafe {
        get_driver().cuGetErrorString(result, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let advice = if result == OUT_OF_MEMORY { ": lower --batch or --size" } else { "" };
    let text = text.to_string_lossy();
    Err(Error::Device(format!("the GPU failed while {doing}: {text} (CUDA error {result}){advice}")))
}

/// The value that a call of the driver leaves behind its pointer.
///
/// # Safety
/// All zeros must be a valid `T`, as for numbers and handles.
pub unsafe fn query<T>(doing: &str, call: impl FnOnce(*mut T) -> Status) -> Result<T> {
    // SAFETY: the caller's promise.
    let mut value = unsafe { mem::zeroed() };
    check(call(&mut value), doing).map(|()| value)
}

/// Held while capturing, and while doing anything that waits for the whole GPU, such as freeing memory:
/// done on another thread, that could spoil the capture.
pub fn exclusive() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Memory of the GPU, or pinned memory of the host. Both have addresses that either side knows.
pub struct Buffer {
    pub address: u64,
    pub bytes: usize,
    on_host: bool,
}

impl Buffer {
    /// `None` if there is not that much.
    pub fn new(bytes: usize, on_host: bool) -> Result<Option<Self>> {
        let _lock = exclusive();
        let (mut address, mut pointer) = (0, ptr::null_mut());
        // SAFETY: each call writes one pointer.
        let result = unsafe {
            if on_host {
                get_driver().cuMemHostAlloc(&mut pointer, bytes, 0)
            } else {
                get_driver().cuMemAlloc_v2(&mut address, bytes)
            }
        };
        if result == OUT_OF_MEMORY {
            return Ok(None);
        }
        check(result, "allocating memory")?;
        if on_host {
            // SAFETY: the allocation has this size. Rust may not see it uninitialised.
            unsafe { pointer.cast::<u8>().write_bytes(0, bytes) };
            address = pointer as u64;
        }
        Ok(Some(Self { address, bytes, on_host }))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let _lock = exclusive();
        // SAFETY: it came from the matching call, and its owner has waited for the work that used it.
        unsafe {
            if self.on_host {
                get_driver().cuMemFreeHost(self.address as *mut c_void)
            } else {
                get_driver().cuMemFree_v2(self.address)
            }
        };
    }
}

/// A kernel on the GPU. It stays loaded as long as the process runs.
#[derive(Debug, Clone, Copy)]
pub struct Function(sys::CUfunction);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Function {}
// SAFETY: as above, and the handle never changes.
unsafe impl Sync for Function {}

impl Function {
    /// `image` must be what NVRTC compiled.
    pub fn load(image: &[u8], name: &str) -> Result<Self> {
        let (name, doing) = (CString::new(name).expect("a name has no NUL"), "loading a kernel");
        let _lock = exclusive();
        // SAFETY: the image is whole, and the results are handles.
        unsafe {
            let module = query(doing, |module| get_driver().cuModuleLoadData(module, image.as_ptr().cast()))?;
            query(doing, |function| get_driver().cuModuleGetFunction(function, module, name.as_ptr()))
                .map(Self)
        }
    }

    /// How many blocks of this size a multiprocessor runs at once.
    pub fn occupancy(self, threads: usize) -> Result<usize> {
        // SAFETY: the function is loaded, and the result is a number.
        let blocks = unsafe {
            query("sizing a grid", |blocks| {
                get_driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, self.0, threads as i32, 0)
            })
        };
        Ok(blocks?.max(1) as usize)
    }
}

/// How a kernel is launched.
#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    pub grid: [usize; 2],
    pub block: [usize; 2],
    /// Whether it may start before the kernels that it follows are done, and wait for them itself.
    pub early: bool,
    /// Whether its blocks go before those of kernels that are not.
    pub urgent: bool,
}

/// A queue of work, which never waits for the default stream.
pub struct Stream(pub sys::CUstream);

impl Stream {
    pub fn new() -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the result is a handle.
        unsafe { query("making a stream", |stream| get_driver().cuStreamCreate(stream, flags)).map(Self) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        check(unsafe { get_driver().cuStreamSynchronize(self.0) }, "running a network")
    }

    /// # Safety
    /// Both ranges must be valid, and left alone by the host, until the copy is done.
    pub unsafe fn copy(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { get_driver().cuMemcpyAsync(to, from, bytes, self.0) }, "copying")
    }

    /// # Safety
    /// The range must be memory of the GPU, in whole words.
    pub unsafe fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { get_driver().cuMemsetD32Async(address, 0, bytes / 4, self.0) }, "clearing memory")
    }

    /// # Safety
    /// `arguments` must be the kernel's one parameter, with pointers to all that it touches.
    pub unsafe fn launch(&self, function: Function, schedule: Schedule, arguments: &mut [u32]) -> Result<()> {
        use sys::{CUlaunchAttribute, CUlaunchAttributeID as Id, CUlaunchAttributeValue as Value};
        let attribute = |id, value| CUlaunchAttribute { id, pad: [0; 4], value };
        let mut attributes = Vec::new();
        if schedule.urgent {
            attributes.push(attribute(Id::CU_LAUNCH_ATTRIBUTE_PRIORITY, Value { priority: -1 }));
        }
        if schedule.early {
            let value = Value { programmaticStreamSerializationAllowed: 1 };
            attributes.push(attribute(Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, value));
        }
        let config = sys::CUlaunchConfig {
            gridDimX: schedule.grid[0] as u32,
            gridDimY: schedule.grid[1] as u32,
            gridDimZ: 1,
            blockDimX: schedule.block[0] as u32,
            blockDimY: schedule.block[1] as u32,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: self.0,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut parameters = [arguments.as_mut_ptr().cast::<c_void>()];
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        let result = unsafe {
            get_driver().cuLaunchKernelEx(&config, function.0, parameters.as_mut_ptr(), ptr::null_mut())
        };
        check(result, "launching a kernel")
    }

    /// Records what `enqueue` puts on this stream, instead of running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let _lock = exclusive();
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.0.into();
        // SAFETY: the stream is alive, the capture ends whatever happens in it, and the results are handles.
        unsafe {
            check(get_driver().cuStreamBeginCapture_v2(self.0, mode), CAPTURING)?;
            let enqueued = enqueue();
            let ended = query(CAPTURING, |graph| get_driver().cuStreamEndCapture(self.0, graph));
            let instance = (enqueued.and(ended.clone())).and_then(|graph| {
                query(CAPTURING, |instance| get_driver().cuGraphInstantiateWithFlags(instance, graph, flags))
            });
            if let Ok(graph) = ended {
                get_driver().cuGraphDestroy(graph);
            }
            instance.map(Graph)
        }
    }

    /// During a capture: the nodes that the next launch would follow.
    pub fn last_nodes(&self) -> Result<Vec<Node>> {
        let (mut status, mut nodes, mut count) = (0, ptr::null(), 0);
        // SAFETY: the list is valid until the next call on this stream, and is copied at once.
        unsafe {
            let (id, graph) = (ptr::null_mut(), ptr::null_mut());
            check(
                get_driver().cuStreamGetCaptureInfo_v2(
                    self.0,
                    &mut status,
                    id,
                    graph,
                    &mut nodes,
                    &mut count,
                ),
                CAPTURING,
            )?;
            Ok((0..count).map(|i| Node(*nodes.add(i))).collect())
        }
    }

    /// During a capture: makes the next launch follow these nodes, and no others.
    pub fn follow(&self, nodes: &[Node]) -> Result<()> {
        let mut nodes: Vec<_> = nodes.iter().map(|node| node.0).collect();
        let flags = sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32;
        let list = if nodes.is_empty() { ptr::null_mut() } else { nodes.as_mut_ptr() };
        // SAFETY: the list has this length, and the driver checks that its nodes are of this capture.
        check(
            unsafe { get_driver().cuStreamUpdateCaptureDependencies(self.0, list, nodes.len(), flags) },
            CAPTURING,
        )
    }

    /// # Safety
    /// The memory that the graph was captured on must still be there.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { get_driver().cuGraphLaunch(graph.0, self.0) }, "launching a graph")
    }

    /// The milliseconds that the GPU takes for what `enqueue` puts on this stream.
    pub fn time(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<f32> {
        let start = Event::record(self)?;
        enqueue()?;
        let end = Event::record(self)?;
        self.wait()?;
        // SAFETY: both events are done, and the result is a number.
        unsafe { query("timing", |time| get_driver().cuEventElapsedTime(time, start.0, end.0)) }
    }
}

const CAPTURING: &str = "capturing a graph";

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the driver frees it when its work is done.
        unsafe { get_driver().cuStreamDestroy_v2(self.0) };
    }
}

struct Event(sys::CUevent);

impl Event {
    fn record(stream: &Stream) -> Result<Self> {
        // SAFETY: the result is a handle, and the stream is alive.
        unsafe {
            let event = query("timing", |event| get_driver().cuEventCreate(event, 0)).map(Self)?;
            check(get_driver().cuEventRecord(event.0, stream.0), "timing").map(|()| event)
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the driver frees it when it is done.
        unsafe { get_driver().cuEventDestroy_v2(self.0) };
    }
}

/// A part of a graph that is being captured.
#[derive(Clone, Copy)]
pub struct Node(sys::CUgraphNode);

/// Captured work, ready to replay.
pub struct Graph(sys::CUgraphExec);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the driver frees it when its replays are done.
        unsafe { get_driver().cuGraphExecDestroy(self.0) };
    }
}
