//! Ablations.

use crate::support::TestDirectory;

#[test]
fn an_ablation_finds_a_real_difference_and_takes_up_where_it_stopped() {
    let directory = TestDirectory::with_trained_model();
    for (from, to) in
        [("circle", "=1+1|x"), ("square", "circle"), ("triangle", "square"), ("circle", "triangle")]
    {
        directory.edit_labels(from, to);
    }
    let call = "ablate shapes --from trained.safetensors --size 64 --device cpu --threads 1 --epochs 4 --out study \
                --vary optimiser.rate=0,0.02";
    let first = directory.json(&format!("{call} --seeds 1"));
    assert!(first["variants"][1]["interval"].is_null() && first["split"] == "test", "{first}");

    let (stdout, log) = directory.run(&format!("{call} --seeds 3 --jobs 2 --json"), 0);
    assert!(log.contains("4 of 6 trainings to do"), "{log}");
    let all: serde_json::Value = serde_json::from_str(&stdout).unwrap();
    let (baseline, trained) = (&all["variants"][0], &all["variants"][1]);
    assert_eq!(trained["maps"][0], first["variants"][1]["map"]);
    assert_eq!(
        trained["difference"].as_f64().unwrap(),
        trained["map"].as_f64().unwrap() - baseline["map"].as_f64().unwrap()
    );
    // The model has squares and triangles the wrong way round, until training moves it.
    assert!(trained["difference"].as_f64() > Some(0.2), "{all}");
    assert!(trained["interval"][0].as_f64() <= trained["difference"].as_f64());
    let alone = directory.json("eval shapes --model study/optimiser.rate=0.02/seed-2 --device cpu");
    assert_eq!(alone["map"], trained["maps"][2]);

    assert!(directory.text("study/ablation.md").starts_with("| Variant | =1+1\\|x | square |"));
    assert!(directory.text("study/ablation.csv").starts_with("variant,ap_=1+1|x,ap_square,"));
    assert_eq!(directory.text("study/ablation.html").matches("<polyline").count(), 12);
    directory.assert_fails(&format!("{call} --batch 4"), 1, "other settings");
}
