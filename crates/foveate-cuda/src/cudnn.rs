//! Dense convolutions through cuDNN's graph interface.

use std::collections::HashMap;
use std::ffi::CStr;
use std::ptr;
use std::sync::OnceLock;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as Type, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::{self, cudnnBackendNumericalNote_t as Note, cudnnDataType_t};
use foveate_engine::{DType, Error, Result, Shape};

use crate::bindings::{CudnnFunctions, Status};
use crate::card::Card;
use crate::driver::{Stream, exclusive};
use crate::libraries::{LIBRARY_PATH_VARIABLE, Library, LibraryRequest};
use crate::memory::Memory;
use crate::plan::{Problem, Product, Span};

/// Engines that want more scratch than this are passed over.
const MAX_WORKSPACE: usize = 256 << 20;

/// How many engines are timed for each problem.
const TRIED_ENGINES: usize = 8;

/// The numbers by which a graph knows its input, weights and output.
const IDS: [i64; 3] = [1, 2, 3];

/// cuDNN 9.11, as `cudnnGetVersion` reports it.
const FIRST_VERSION_REQUIRING_TURING: usize = 91100;

static FUNCTIONS: OnceLock<CudnnFunctions> = OnceLock::new();

/// Loads cuDNN 9 for a driver of this major version of CUDA, and checks that it supports `card`.
pub fn load(cuda: u32, card: Option<&Card>) -> Result<Library> {
    let is_before_turing = card.is_some_and(Card::is_before_turing);
    let request = LibraryRequest::cudnn(cuda, is_before_turing);
    let (library, path) = request.load()?;
    // SAFETY: the signatures are those of `cudnn_graph.h` in cuDNN 9, the version in the file's name.
    let functions = unsafe { CudnnFunctions::bind(library) }?;
    // SAFETY: the call takes no arguments.
    let number = unsafe { FUNCTIONS.get_or_init(|| functions).cudnnGetVersion() };
    let version = format!("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
    if is_before_turing && number >= FIRST_VERSION_REQUIRING_TURING {
        return Err(Error::Device(format!(
            "cuDNN {version} ({}) does not support compute capabilities below 7.5: run `pip install {}`, and \
             set {LIBRARY_PATH_VARIABLE} to that site-packages directory",
            path.display(),
            request.package
        )));
    }
    Ok(Library { path, version })
}

fn get_functions() -> &'static CudnnFunctions {
    FUNCTIONS.get().expect("opening the GPU loads cuDNN")
}

fn check(status: Status) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let mut detail = [0; 256];
    // SAFETY: the name is static, and the detail's last byte stays zero.
    let [name, detail] = unsafe {
        get_functions().cudnnGetLastErrorString(detail.as_mut_ptr(), 255);
        [get_functions().cudnnGetErrorString(status), detail.as_ptr()]
            .map(|text| CStr::from_ptr(text).to_string_lossy().into_owned())
    };
    Err(Error::Device(format!("cuDNN failed: {name} {}", detail.lines().next().unwrap_or_default())))
}

#[repr(transparent)]
struct Descriptor(sys::cudnnBackendDescriptor_t);

impl Descriptor {
    fn new(kind: Kind) -> Result<Self> {
        let mut descriptor = ptr::null_mut();
        // SAFETY: the call writes one handle.
        check(unsafe { get_functions().cudnnBackendCreateDescriptor(kind, &mut descriptor) })
            .map(|()| Self(descriptor))
    }

    /// `T` must be the C type that `kind` names.
    fn with<T>(self, name: Name, kind: Type, values: &[T]) -> Result<Self> {
        // SAFETY: cuDNN copies this many values of that type.
        check(unsafe {
            get_functions().cudnnBackendSetAttribute(
                self.0,
                name,
                kind,
                values.len() as i64,
                values.as_ptr().cast(),
            )
        })?;
        Ok(self)
    }

    fn with_numbers(self, name: Name, values: &[usize]) -> Result<Self> {
        self.with(name, CUDNN_TYPE_INT64, &values.iter().map(|&value| value as i64).collect::<Vec<_>>())
    }

    fn with_part(self, name: Name, part: &Self) -> Result<Self> {
        self.with(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &[part.0])
    }

    fn finish(self) -> Result<Self> {
        // SAFETY: the descriptor is alive.
        check(unsafe { get_functions().cudnnBackendFinalize(self.0) }).map(|()| self)
    }

    /// Fills the start of `values`, and keeps just that. `T` must be the C type that `kind` names.
    fn get<T>(&self, name: Name, kind: Type, mut values: Vec<T>) -> Result<Vec<T>> {
        let (room, mut count) = (values.len() as i64, 0);
        // SAFETY: cuDNN writes at most `room` values of that type.
        check(unsafe {
            get_functions().cudnnBackendGetAttribute(
                self.0,
                name,
                kind,
                room,
                &mut count,
                values.as_mut_ptr().cast(),
            )
        })?;
        values.truncate(count as usize);
        Ok(values)
    }

    fn parts(&self, name: Name, kind: Kind, max_count: usize) -> Result<Vec<Self>> {
        self.get(
            name,
            CUDNN_TYPE_BACKEND_DESCRIPTOR,
            (0..max_count).map(|_| Self::new(kind)).collect::<Result<_>>()?,
        )
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        unsafe { get_functions().cudnnBackendDestroyDescriptor(self.0) };
    }
}

/// One way to compute a problem.
struct Engine {
    plan: Descriptor,
    workspace: usize,
    _config: Descriptor,
}

struct Handle(sys::cudnnHandle_t);

impl Drop for Handle {
    fn drop(&mut self) {
        let _lock = exclusive();
        // SAFETY: it is destroyed once, after the plans that were made with it.
        unsafe { get_functions().cudnnDestroy(self.0) };
    }
}

/// cuDNN on one stream.
pub struct Cudnn {
    /// The fastest engine for each problem, and the descriptors that it came from.
    engines: HashMap<Problem, (Engine, Vec<Descriptor>)>,
    handle: Handle,
}

impl Cudnn {
    pub fn new(stream: &Stream) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the first call writes one handle, and the stream outlives it.
        unsafe {
            let lock = exclusive();
            check(get_functions().cudnnCreate(&mut handle))?;
            drop(lock);
            let handle = Handle(handle);
            check(get_functions().cudnnSetStream(handle.0, stream.0))?;
            Ok(Self { engines: HashMap::new(), handle })
        }
    }

    /// Chooses an engine by timing the likeliest ones on these operands, which spoils the result's.
    /// This also loads their code, which must not happen during a capture.
    pub fn prepare(
        &mut self,
        problem: Problem,
        spans: [Span; 3],
        memory: &mut Memory,
        stream: &Stream,
    ) -> Result<()> {
        if let Some((engine, _)) = self.engines.get(&problem) {
            return memory.reserve(problem.workspace().space, engine.workspace, stream);
        }
        let mut parts = self.describe(&problem)?;
        let mut best: Result<(f32, Engine)> =
            Err(Error::Device(format!("cuDNN has no engine for {problem:?}")));
        for engine in self.candidates(&mut parts, problem.dtype)? {
            let run = |memory: &Memory| self.execute(&engine, &problem, spans, memory);
            let time = (memory.reserve(problem.workspace().space, engine.workspace, stream))
                .and_then(|()| run(memory))
                .and_then(|()| stream.time(|| (0..3).try_for_each(|_| run(memory))));
            match time {
                Ok(time) if best.as_ref().is_ok_and(|(min_time, _)| *min_time <= time) => {}
                Ok(time) => best = Ok((time, engine)),
                Err(error) => best = best.or(Err(error)),
            }
        }
        let (_, engine) = best?;
        memory.reserve(problem.workspace().space, engine.workspace, stream)?;
        self.engines.insert(problem, (engine, parts));
        Ok(())
    }

    /// Enqueues a problem that was prepared.
    pub fn run(&self, problem: &Problem, spans: [Span; 3], memory: &Memory) -> Result<()> {
        self.execute(&self.engines[problem].0, problem, spans, memory)
    }

    fn execute(&self, engine: &Engine, problem: &Problem, spans: [Span; 3], memory: &Memory) -> Result<()> {
        let workspace = memory.address(Span { bytes: engine.workspace, ..problem.workspace() });
        let pointers = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .with(
                CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                CUDNN_TYPE_VOID_PTR,
                &spans.map(|span| memory.address(span)),
            )?
            .with(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, &IDS)?
            .with(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, &[workspace])?
            .finish()?;
        // SAFETY: the spans have the problem's sizes, and `address` checked them.
        check(unsafe { get_functions().cudnnBackendExecute(self.handle.0, engine.plan.0, pointers.0) })
    }

    /// The problem's graph, last in a list of the descriptors that it is made of.
    fn describe(&self, problem: &Problem) -> Result<Vec<Descriptor>> {
        let (layer, window) = (problem.layer, problem.layer.window);
        let shapes =
            [layer.input, Shape::new(layer.output.c, window.size, window.size, layer.input.c), layer.output];
        let mut parts: Vec<_> = (shapes.into_iter().zip(IDS))
            .map(|(shape, id)| tensor(shape, problem.dtype, id))
            .collect::<Result<_>>()?;
        let mode = sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
        parts.push(
            Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
                .with(
                    CUDNN_ATTR_CONVOLUTION_COMP_TYPE,
                    CUDNN_TYPE_DATA_TYPE,
                    &[cudnnDataType_t::CUDNN_DATA_FLOAT],
                )?
                .with(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, &[mode])?
                .with_numbers(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &[2])?
                .with_numbers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &[window.pad[0]; 2])?
                .with_numbers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &[window.pad[1]; 2])?
                .with_numbers(CUDNN_ATTR_CONVOLUTION_DILATIONS, &[1; 2])?
                .with_numbers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &[window.stride; 2])?
                .finish()?,
        );
        let (kind, names, [alpha, beta]) = attribute_names(problem.product);
        let operation = (names.into_iter().zip(&parts))
            .try_fold(Descriptor::new(kind)?, |operation, (name, part)| operation.with_part(name, part))?
            .with(alpha, CUDNN_TYPE_FLOAT, &[1f32])?
            .with(beta, CUDNN_TYPE_FLOAT, &[0f32])?
            .finish()?;
        let graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .with_part(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operation)?
            .with(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &[self.handle.0])?
            .finish()?;
        parts.extend([operation, graph]);
        Ok(parts)
    }

    /// The first few suitable engines that cuDNN's heuristics name for the graph that ends `parts`.
    fn candidates(&self, parts: &mut Vec<Descriptor>, dtype: DType) -> Result<Vec<Engine>> {
        use sys::cudnnBackendHeurMode_t::{CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
        let (graph, mut engines) = (parts.len() - 1, Vec::new());
        for mode in [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK] {
            let heuristics = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
                .with_part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &parts[graph])?
                .with(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &[mode])?
                .finish()?;
            let configs =
                heuristics.parts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, 64)?;
            parts.push(heuristics);
            // An engine that cannot take the problem says so when its plan is made.
            let suitable = configs.into_iter().filter(|config| is_suitable(config, dtype).unwrap_or(false));
            let planned = suitable.filter_map(|config| self.plan(config).ok());
            engines.extend(planned.filter(|engine| engine.workspace <= MAX_WORKSPACE).take(TRIED_ENGINES));
            if !engines.is_empty() {
                break;
            }
        }
        Ok(engines)
    }

    fn plan(&self, config: Descriptor) -> Result<Engine> {
        let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
            .with(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &[self.handle.0])?
            .with_part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &config)?
            .finish()?;
        let workspace = plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, vec![0i64])?;
        Ok(Engine { plan, workspace: workspace.iter().sum::<i64>() as usize, _config: config })
    }
}

/// Whether an engine is as exact as a plain product, and starts without compiling. On `f32`, tensor cores
/// mean TF32.
fn is_suitable(config: &Descriptor, dtype: DType) -> Result<bool> {
    let engines = config.parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?;
    let Some(engine) = engines.first() else { return Ok(false) };
    // As numbers, since a newer cuDNN has notes that the enums lack.
    let numerical =
        engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, vec![0u32; 32])?;
    let behaviour = engine.get(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, vec![0u32; 32])?;
    let has = |note: Note| numerical.contains(&(note as u32));
    let is_inexact = has(Note::CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS)
        || has(Note::CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION)
        || (dtype == DType::F32 && has(Note::CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
    let compiles = sys::cudnnBackendBehaviorNote_t::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32;
    Ok(!is_inexact && !behaviour.contains(&compiles))
}

fn tensor(Shape { n, h, w, c }: Shape, dtype: DType, id: i64) -> Result<Descriptor> {
    let dtype = match dtype {
        DType::F32 => cudnnDataType_t::CUDNN_DATA_FLOAT,
        DType::Bf16 => cudnnDataType_t::CUDNN_DATA_BFLOAT16,
        DType::F16 => cudnnDataType_t::CUDNN_DATA_HALF,
        DType::U8 => cudnnDataType_t::CUDNN_DATA_UINT8,
    };
    Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
        .with(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &[dtype])?
        .with_numbers(CUDNN_ATTR_TENSOR_DIMENSIONS, &[n, c, h, w])?
        .with_numbers(CUDNN_ATTR_TENSOR_STRIDES, &[h * w * c, 1, w * c, c])?
        .with(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &[id])?
        .with_numbers(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[32])?
        .finish()
}

/// A product's operation; the names of its input, weights, output and convolution; and of its two factors.
fn attribute_names(product: Product) -> (Kind, [Name; 4], [Name; 2]) {
    match product {
        Product::Forward => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
            ],
            [CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA],
        ),
        Product::InputGradient => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
            ],
            [CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA],
        ),
        Product::WeightGradient => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
            ],
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    }
}
