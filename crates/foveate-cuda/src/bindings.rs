//! The functions of the driver and of cuDNN, bound to the library files that `libraries` chose.
//!
//! `cudarc` supplies only the argument types. Its own functions search for a library again, unversioned names
//! first, and return status codes as Rust enums, for which a newer library's code is undefined behaviour.

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as AttributeName, cudnnBackendAttributeType_t as AttributeType,
    cudnnBackendDescriptor_t as Descriptor, cudnnBackendDescriptorType_t as DescriptorType, cudnnHandle_t,
};
use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUgraph, CUgraphExec,
    CUgraphNode, CUlaunchConfig, CUmodule, CUstream, CUstreamCaptureMode,
};

/// A library's status code. Zero is success.
pub type Status = c_uint;

/// Declares a table of a library's C functions, with a method that calls each.
macro_rules! declare_functions {
    ($table:ident, $library:literal; $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case, reason = "the C names")]
        pub struct $table {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments, reason = "the C signatures")]
        impl $table {
            #[cfg(all(test, target_os = "linux"))]
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            /// # Safety
            /// The functions of `library` must have the declared signatures.
            pub unsafe fn bind(library: &'static libloading::Library) -> foveate_engine::Result<Self> {
                let missing_symbol =
                    |name| foveate_engine::Error::Device(format!("{} is unusable: it lacks {name}", $library));
                // SAFETY: the caller guarantees the signatures, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| missing_symbol(stringify!($name)))?,)*
                    })
                }
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) $(-> $result)? {
                // SAFETY: the caller upholds the C function's contract.
                unsafe { (self.$name)($($argument),*) }
            })*
        }
    };
}

declare_functions! {
    DriverFunctions, "the NVIDIA driver";
    fn cuCtxSetCurrent(context: CUcontext) -> Status;
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) -> Status;
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice) -> Status;
    fn cuDeviceGetCount(count: *mut c_int) -> Status;
    fn cuDeviceGetName(name: *mut c_char, length: c_int, device: CUdevice) -> Status;
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) -> Status;
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice) -> Status;
    fn cuEventCreate(event: *mut CUevent, flags: c_uint) -> Status;
    fn cuEventDestroy_v2(event: CUevent) -> Status;
    fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent) -> Status;
    fn cuEventRecord(event: CUevent, stream: CUstream) -> Status;
    fn cuGetErrorString(status: Status, text: *mut *const c_char) -> Status;
    fn cuGraphDestroy(graph: CUgraph) -> Status;
    fn cuGraphExecDestroy(instance: CUgraphExec) -> Status;
    fn cuGraphInstantiateWithFlags(instance: *mut CUgraphExec, graph: CUgraph, flags: c_ulonglong) -> Status;
    fn cuGraphLaunch(instance: CUgraphExec, stream: CUstream) -> Status;
    fn cuInit(flags: c_uint) -> Status;
    fn cuLaunchKernelEx(
        config: *const CUlaunchConfig, function: CUfunction, parameters: *mut *mut c_void, extra: *mut *mut c_void
    ) -> Status;
    fn cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize) -> Status;
    fn cuMemFreeHost(pointer: *mut c_void) -> Status;
    fn cuMemFree_v2(address: CUdeviceptr) -> Status;
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> Status;
    fn cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, flags: c_uint) -> Status;
    fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream) -> Status;
    fn cuMemsetD32Async(address: CUdeviceptr, value: c_uint, count: usize, stream: CUstream) -> Status;
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) -> Status;
    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) -> Status;
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: *mut c_int, function: CUfunction, block_size: c_int, shared_bytes: usize
    ) -> Status;
    fn cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode) -> Status;
    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint) -> Status;
    fn cuStreamDestroy_v2(stream: CUstream) -> Status;
    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph) -> Status;
    fn cuStreamGetCaptureInfo_v2(
        stream: CUstream, capture_status: *mut c_uint, id: *mut u64, graph: *mut CUgraph,
        nodes: *mut *const CUgraphNode, node_count: *mut usize
    ) -> Status;
    fn cuStreamSynchronize(stream: CUstream) -> Status;
    fn cuStreamUpdateCaptureDependencies(
        stream: CUstream, nodes: *mut CUgraphNode, node_count: usize, flags: c_uint
    ) -> Status;
}

// Bound first, since a driver that is too old lacks some of the other functions.
declare_functions! {
    DriverVersionFunction, "the NVIDIA driver";
    fn cuDriverGetVersion(version: *mut c_int) -> Status;
}

declare_functions! {
    CudnnFunctions, "cuDNN";
    fn cudnnBackendCreateDescriptor(kind: DescriptorType, descriptor: *mut Descriptor) -> Status;
    fn cudnnBackendDestroyDescriptor(descriptor: Descriptor) -> Status;
    fn cudnnBackendExecute(handle: cudnnHandle_t, plan: Descriptor, variant_pack: Descriptor) -> Status;
    fn cudnnBackendFinalize(descriptor: Descriptor) -> Status;
    fn cudnnBackendGetAttribute(
        descriptor: Descriptor, name: AttributeName, kind: AttributeType, capacity: i64, count: *mut i64,
        values: *mut c_void
    ) -> Status;
    fn cudnnBackendSetAttribute(
        descriptor: Descriptor, name: AttributeName, kind: AttributeType, count: i64, values: *const c_void
    ) -> Status;
    fn cudnnCreate(handle: *mut cudnnHandle_t) -> Status;
    fn cudnnDestroy(handle: cudnnHandle_t) -> Status;
    fn cudnnGetErrorString(status: Status) -> *const c_char;
    fn cudnnGetLastErrorString(message: *mut c_char, capacity: usize);
    fn cudnnGetVersion() -> usize;
    fn cudnnSetStream(handle: cudnnHandle_t, stream: CUstream) -> Status;
}
