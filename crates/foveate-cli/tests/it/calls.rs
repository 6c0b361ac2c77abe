//! Exit codes, messages and the shapes of JSON.

use std::fs;

use crate::support::TestDirectory;

#[test]
fn wrong_calls_exit_with_2_and_failures_with_1() {
    let directory = TestDirectory::new(4);
    fs::write(directory.path("bad.toml"), "epochs = 3\n[augment]\nflipp = 0.5\n").unwrap();
    fs::write(directory.path("cut.safetensors"), &directory.read("tiny.safetensors")[..5000]).unwrap();
    fs::create_dir(directory.path("empty")).unwrap();
    let cases = [
        ("train", 2, "name the DATA"),
        ("train shapes --set optimiser.rat=1", 2, "unknown field `rat`"),
        ("train shapes --set epochs=many", 2, "epochs"),
        ("train shapes --config bad.toml", 2, "bad.toml:3: unknown field `flipp`"),
        ("train shapes --epochs 0", 2, "epochs is 0"),
        ("train shapes --time soon", 2, "time"),
        ("train shapes --set augment.mosaic=2", 2, "augment.mosaic"),
        ("train shapes --arch vit", 2, "vit"),
        ("detect shapes --conf 7", 2, "from 0 to 1"),
        ("ablate shapes --vary colour=red,blue", 2, "unknown field `colour`"),
        ("train nowhere", 1, "nowhere"),
        ("train --resume empty", 1, "no checkpoint"),
        ("train shapes TINY --arch ssd", 1, "keeps its own arch"),
        ("detect missing.jpg", 1, "missing.jpg"),
        ("detect empty", 1, "no image in empty"),
        ("detect shapes --model cut.safetensors", 1, "cut.safetensors"),
        ("info tiny.safetensors --size 7", 1, "7x7"),
        ("shapes shapes", 1, "not empty"),
    ];
    for (arguments, code, cause) in cases {
        directory.assert_fails(arguments, code, cause);
    }
    assert!(!directory.path("runs").exists(), "a call that fails leaves nothing behind");
}

#[test]
fn info_describes_new_stored_and_embedded_models() {
    let directory = TestDirectory::new(1);
    let (small, large) =
        (directory.json("info tiny.safetensors"), directory.json("info tiny.safetensors --size 128"));
    assert_eq!(small["arch"], "anchor-free");
    assert_eq!(large["gflops"].as_f64().unwrap(), 4.0 * small["gflops"].as_f64().unwrap());
    // The bytes also count a mean and a variance for each of 128 channels, and the input's six constants.
    assert_eq!(
        small["bytes_f32"].as_u64().unwrap(),
        4 * (small["parameters"].as_u64().unwrap() + 2 * 128 + 6)
    );
    assert_eq!(directory.json("info --arch ssd --classes 3")["classes"].as_array().unwrap().len(), 3);
    assert_eq!(directory.json("info")["classes"][14], "person");
}

#[test]
fn bench_reports_its_conditions() {
    let directory = TestDirectory::new(1);
    for mode in ["infer", "train"] {
        let flags = "--device cpu --threads 1 --precision f32 --batch 2 --runs 3 --seconds 0";
        let timing = directory.json(&format!("bench tiny.safetensors --mode {mode} {flags}"));
        assert_eq!(
            serde_json::json!([timing["device"], timing["precision"], timing["threads"]]),
            serde_json::json!(["cpu", "f32", 1])
        );
        assert!(timing["median_ms"].is_f64() && timing["runs"] == 3, "{timing}");
    }
}
