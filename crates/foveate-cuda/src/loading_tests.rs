//! Library selection and status codes, against mock libraries in a child process.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::bindings::{CudnnFunctions, DriverFunctions, DriverVersionFunction};
use crate::gpu::probe_system;

/// Compiles a shared library from `definitions`, with a function that returns 0 for each of the other `names`.
fn build_mock_library(path: &Path, names: &[&str], definitions: &[String]) {
    let stubs = (names.iter())
        .filter(|name| !definitions.iter().any(|definition| definition.contains(&format!(" {name}("))))
        .map(|name| format!("int {name}() {{ return 0; }}"));
    let source = path.with_added_extension("c");
    fs::write(&source, Vec::from_iter(stubs.chain(definitions.iter().cloned())).join("\n")).unwrap();
    let status = Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([path, &source]).status().unwrap();
    assert!(status.success());
}

fn build_mock_driver(path: &Path, capability: u32, init_status: u32) {
    let (major, minor) = (capability / 10, capability % 10);
    let definitions = [
        "int cuDriverGetVersion(int* version) { *version = 12040; return 0; }".into(),
        format!("int cuInit() {{ return {init_status}; }}"),
        // Attribute 75 is the major compute capability.
        format!(
            "int cuDeviceGetAttribute(int* value, int id) {{ *value = id == 75 ? {major} : {minor}; return 0; }}"
        ),
    ];
    build_mock_library(path, &[DriverFunctions::NAMES, DriverVersionFunction::NAMES].concat(), &definitions);
}

fn build_mock_cudnn(path: &Path, version: u32) {
    build_mock_library(
        path,
        CudnnFunctions::NAMES,
        &[format!("long cudnnGetVersion() {{ return {version}; }}")],
    );
}

/// The `SystemProbe` of a child process whose dynamic loader searches `directory` first.
fn probe_in_child_process(directory: &Path) -> String {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--ignored", "--nocapture", "print_survey"]).stderr(Stdio::inherit());
    let output = command.env("LD_LIBRARY_PATH", directory).env_remove("FOVEATE_CUDA_PATH").output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "the entry point of the child process"]
fn print_survey() {
    println!("{:?}", probe_system());
}

#[test]
fn unversioned_libraries_do_not_override_the_chosen_ones() {
    let directory = tempfile::tempdir().unwrap();
    build_mock_driver(&directory.path().join("libcuda.so.1"), 86, 0);
    build_mock_driver(&directory.path().join("libcuda.so"), 86, 34);
    build_mock_cudnn(&directory.path().join("libcudnn.so.9"), 91402);
    build_mock_cudnn(&directory.path().join("libcudnn.so"), 8907);
    let output = probe_in_child_process(directory.path());
    assert!(output.contains("capability: 86") && output.contains("version: \"9.14.2\""), "{output}");
}

#[test]
fn an_unknown_driver_status_is_reported_by_number() {
    let directory = tempfile::tempdir().unwrap();
    build_mock_driver(&directory.path().join("libcuda.so.1"), 86, 54321);
    let output = probe_in_child_process(directory.path());
    assert!(output.contains("unknown error (CUDA error 54321)"), "{output}");
}

#[test]
fn pascal_and_volta_need_a_cudnn_before_9_11() {
    for (capability, version, is_supported) in [(61, 91002, true), (70, 91100, false), (75, 91100, true)] {
        let directory = tempfile::tempdir().unwrap();
        build_mock_driver(&directory.path().join("libcuda.so.1"), capability, 0);
        build_mock_cudnn(&directory.path().join("libcudnn.so.9"), version);
        let output = probe_in_child_process(directory.path());
        assert_eq!(output.contains("cudnn: Ok("), is_supported, "{output}");
        assert_eq!(output.contains("nvidia-cudnn-cu12==9.10.*"), !is_supported, "{output}");
    }
}
