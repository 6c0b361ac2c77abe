//! What can be tested without a GPU: planning, messages, the cache, and that the kernels compile.
//! With one, `foveate doctor` tests the rest.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use foveate_engine::program::{Instruction, Program, Tensor};
use foveate_engine::self_check::{Case, cases, quick_cases};
use foveate_engine::{
    Conv, DType, Device, DeviceInfo, Input, Optimiser, Output, ParameterBuffer, PlanId, Precision,
    ReferenceDevice, Request, Result, Segment, Shape, Step, compile,
};
use rayon::prelude::*;

use crate::card::Card;
use crate::driver::no_driver;
use crate::gpu::{NEWEST_CUDA, library_version};
use crate::libraries::LibraryRequest;
use crate::nvrtc::{Compiler, read_sealed, write_sealed};
use crate::plan::call::{Variant, divisor};
use crate::plan::{self, Plan, Space, Target, Work, order, update};

/// A device that fuses as a GPU does, and runs nothing.
struct Fuser;

impl Device for Fuser {
    fn info(&self) -> DeviceInfo {
        ReferenceDevice::default().info()
    }
    fn fuses(&self, instruction: &Instruction, tensors: &[Tensor]) -> bool {
        plan::fuses(instruction, tensors)
    }
    fn write(&mut self, _: ParameterBuffer, _: Vec<f32>) -> Result<()> {
        unreachable!()
    }
    fn read(&mut self, _: ParameterBuffer) -> Result<Vec<f32>> {
        unreachable!()
    }
    fn load(&mut self, _: PlanId, _: Arc<Program>) -> Result<()> {
        unreachable!()
    }
    fn unload(&mut self, _: PlanId) {}
    fn forward(&mut self, _: PlanId, _: &[Input]) -> Result<()> {
        unreachable!()
    }
    fn outputs(&mut self, _: PlanId) -> Result<Vec<Output<'_>>> {
        unreachable!()
    }
    fn backward(&mut self, _: PlanId) -> Result<()> {
        unreachable!()
    }
    fn update(&mut self, _: &Step, _: &[Segment], _: f32) -> Result<()> {
        unreachable!()
    }
    fn gradient_norm(&mut self) -> Result<f32> {
        unreachable!()
    }
}

fn plan(case: &Case, precision: Precision, training: bool) -> Result<Plan> {
    let trained = case.trained();
    let request = Request { inputs: &case.signature(), precision, trained: training.then_some(&trained) };
    Plan::new(&compile(&case.network.graph, &request, &Fuser)?, Target { multiprocessors: 132 })
}

fn plans(cases: &[Case], precision: Precision) -> Vec<Plan> {
    cases
        .iter()
        .flat_map(|case| [true, false].map(|training| plan(case, precision, training).unwrap()))
        .collect()
}

#[test]
fn launches_that_share_memory_are_ordered_and_others_are_free() {
    let mut free = 0;
    for half in plans(&cases(), Precision::Bf16).iter().flat_map(|plan| &plan.halves) {
        let mut ancestors: Vec<HashSet<usize>> = Vec::new();
        for (index, launch) in half.iter().enumerate() {
            let inherited = launch.after.iter().flat_map(|&earlier| &ancestors[earlier]);
            let all: HashSet<_> = inherited.chain(&launch.after).copied().collect();
            for earlier in (0..index).filter(|earlier| !all.contains(earlier)) {
                assert!(
                    !order::conflict(&half[earlier], launch),
                    "{} and {}",
                    half[earlier].label,
                    launch.label
                );
                free += 1;
            }
            ancestors.push(all);
        }
    }
    assert!(free > 100);
}

#[test]
fn every_launch_stays_inside_what_its_plan_reserves() {
    for plan in plans(&cases(), Precision::F16) {
        for span in plan.halves.iter().flatten().flat_map(|launch| launch.reads.iter().chain(&launch.writes))
        {
            assert!(plan.sizes.get(&span.space).is_none_or(|&size| span.end() <= size), "{span:?}");
            assert_eq!(span.start % 128, 0);
        }
        assert!(plan.sizes[&Space::Arena] > 0);
    }
}

#[test]
fn only_heavy_aligned_convolutions_go_to_cudnn() {
    let products = |input, conv| {
        let plan = plan(&Case::conv(input, conv), Precision::Bf16, true).unwrap();
        plan.work_items().filter(|work| matches!(work, Work::Cudnn(..))).count()
    };
    assert_eq!(products(Shape::new(16, 52, 52, 128), Conv::new(256, 3)), 3);
    assert_eq!(products(Shape::new(16, 52, 52, 128), Conv::new(126, 3)), 0);
    assert_eq!(products(Shape::new(32, 75, 75, 24), Conv::new(144, 1)), 0);
    assert_eq!(products(Shape::new(32, 19, 19, 576), Conv::depthwise(3)), 0);
}

#[test]
fn a_tensor_beyond_32_bit_indices_is_refused() {
    let case = Case::conv(Shape::new(512, 512, 512, 16), Conv::new(16, 1));
    assert!(
        plan(&case, Precision::Bf16, false).unwrap_err().to_string().ends_with("lower --batch or --size")
    );
}

#[test]
fn divisors_divide_exactly() {
    for value in (1..700).chain([90_000, 173_056, (1 << 31) - 1]) {
        let [_, multiplier, shift] = divisor(value);
        let top = i32::MAX as u32;
        for n in [0, 1, value - 1, value, 12_345_678, top / value * value - 1, top / value * value, top] {
            let high = ((u64::from(n) * u64::from(multiplier)) >> 32) as u32;
            assert_eq!((high + n) >> shift, n / value);
        }
    }
}

#[test]
fn messages_name_what_is_missing_and_how_to_get_it() {
    assert!(no_driver().to_string().contains("NVIDIA driver"));
    let message = |request: LibraryRequest| request.missing().to_string();
    assert!(message(LibraryRequest::cudnn(12, false)).contains("`pip install nvidia-cudnn-cu12`"));
    assert!(message(LibraryRequest::cudnn(13, false)).contains("`pip install nvidia-cudnn-cu13`"));
    assert!(message(LibraryRequest::cudnn(12, true)).contains("`pip install \"nvidia-cudnn-cu12==9.10.*\"`"));
    assert!(message(LibraryRequest::nvrtc(12)).contains("`pip install nvidia-cuda-nvrtc-cu12`"));
}

#[test]
fn libraries_suit_both_the_driver_and_the_card() {
    let card = |capability| Card { name: String::new(), capability, memory: 0, multiprocessors: 1 };
    assert_eq!(library_version(Some((12, 4)), Some(&card(89))), 12);
    assert_eq!(library_version(Some((13, 0)), Some(&card(61))), 12);
    assert_eq!(library_version(Some((14, 0)), Some(&card(90))), 13);
    assert_eq!((LibraryRequest::nvrtc(12).files.len(), LibraryRequest::nvrtc(13).files.len()), (1, 2));
}

fn create_empty_file(path: PathBuf) -> PathBuf {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, "").unwrap();
    path
}

#[test]
fn libraries_are_found_in_pips_directories() {
    for directory in ["nvidia/cudnn/lib", "nvidia/cudnn/bin", "torch/lib"] {
        let (site, request) = (tempfile::tempdir().unwrap(), LibraryRequest::cudnn(13, false));
        let file = create_empty_file(site.path().join(directory).join(&request.files[0]));
        assert_eq!(request.under([site.path().into()].into_iter()).collect::<Vec<_>>(), [file]);
    }
}

#[test]
fn the_dlls_that_cudnn_loads_by_name_are_preloaded() {
    for (cudnn_directory, cublas_directory) in [
        ("nvidia/cudnn/bin", "nvidia/cublas/bin"),
        ("nvidia/cudnn/bin", "nvidia/cu13/bin/x86_64"),
        ("torch/lib", "torch/lib"),
    ] {
        let site = tempfile::tempdir().unwrap();
        let create = |directory: &str, name: &str| create_empty_file(site.path().join(directory).join(name));
        let [cudnn, ..] = ["cudnn64_9.dll", "cudnn_ops_infer64_8.dll", "torch_cuda.dll"]
            .map(|name| create(cudnn_directory, name));
        let expected = HashSet::from([
            create(cudnn_directory, "cudnn_graph64_9.dll"),
            create(cudnn_directory, "cudnn_engines_precompiled64_9.dll"),
            create(cublas_directory, "cublasLt64_12.dll"),
        ]);
        assert_eq!(HashSet::from_iter(LibraryRequest::cudnn(12, false).find_dependencies(&cudnn)), expected);
    }
}

#[test]
fn a_damaged_cache_entry_is_not_used() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("kernels/entry");
    write_sealed(&path, b"machine code").unwrap();
    assert_eq!(read_sealed(&path).unwrap(), b"machine code");
    let whole = std::fs::read(&path).unwrap();
    for damaged in [&whole[1..], &whole[..whole.len() - 1], &[]] {
        std::fs::write(&path, damaged).unwrap();
        assert_eq!(read_sealed(&path), None);
    }
}

/// Variants that between them give each open constant of each kernel every value that the cases need.
fn covering_variants(cases: &[Case], precision: Precision) -> Vec<Variant> {
    let optimisers = [Optimiser::Sgd { momentum: 0.9 }, Optimiser::AdamW { betas: [0.9; 2], epsilon: 0.1 }];
    let step = |optimiser| Step { optimiser, number: 1, rate: 1.0, decay: 0.0, clip: 1.0, ema_decay: 0.0 };
    let rounded = Some(precision.dtype()).filter(|&dtype| dtype != DType::F32);
    let updates = optimisers.map(|optimiser| update::calls(&step(optimiser), 1, 1.0, rounded));
    let (plans, mut seen) = (plans(cases, precision), HashSet::new());
    let variants =
        plans.iter().flat_map(Plan::calls).chain(updates.iter().flatten()).map(|call| &call.variant);
    let is_new = |variant: &&Variant| {
        let constants = variant.header.lines().filter(|line| line.starts_with("#define"));
        constants.filter(|line| seen.insert((variant.family, line.to_string()))).count() > 0
    };
    variants.filter(is_new).cloned().collect()
}

#[test]
fn every_kernel_compiles() {
    let compiler = match Compiler::load(NEWEST_CUDA) {
        Ok(compiler) => compiler,
        Err(error) if std::env::var_os("FOVEATE_REQUIRE_NVRTC").is_some() => panic!("{error}"),
        Err(error) => return eprintln!("skipped: {error}"),
    };
    let targets = [
        (cases(), Precision::Bf16, 90),
        (quick_cases(), Precision::F16, 75),
        (quick_cases(), Precision::F32, 86),
    ];
    for (cases, precision, capability) in targets {
        covering_variants(&cases, precision).par_iter().for_each(|variant| {
            let image = compiler.compile(&variant.source(), capability);
            assert!(
                image.unwrap_or_else(|error| panic!("{error}\n{}", variant.header)).starts_with(b"\x7fELF")
            );
        });
    }
}
