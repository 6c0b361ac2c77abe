//! Building models, and changing their attention units, classes and anchors.

use foveate::train::{Freeze, Overrides, Settings};
use foveate::{Arch, Attention, AttentionSpec, AttentionStart, Backbone, Head, Model, ModelSpec, Part};

use crate::networks::{candidates, names, small_model, small_spec};

const ONE_STAGE: [Arch; 3] = [Arch::AnchorFree, Arch::Ssd, Arch::Yolov3];

#[test]
fn yolov3_has_the_sizes_of_the_papers_first_table() {
    let mut model = Model::build(&ModelSpec::new(Arch::Yolov3), &names(&["a", "b", "c"]), 0).unwrap();
    for (&attention, megabytes) in Attention::ALL.iter().zip([246.3, 251.6, 251.6, 257.0, 262.3, 262.5]) {
        model = model.with_attention(&attention.into(), 0).unwrap();
        assert!(
            (model.bytes_f32() as f64 / 1e6 - megabytes).abs() < 0.5,
            "{attention}: {}",
            model.bytes_f32()
        );
    }
}

#[test]
fn backbones_have_the_published_numbers_of_parameters() {
    // Each is timm's count without the classifier, and for the mobile ones without their last convolution.
    for (backbone, published) in [
        (Backbone::MobileNetV2, 1_811_712),
        (Backbone::EfficientNetB0, 3_595_388),
        (Backbone::ResNet18, 11_176_512),
        (Backbone::ResNet50, 23_508_032),
    ] {
        let spec = ModelSpec { backbone: Some(backbone), ..ModelSpec::default() };
        let params = Model::build(&spec, &names(&["a"]), 0).unwrap().network.graph.params;
        let own =
            params.iter().filter(|param| param.name.starts_with("backbone.") && param.role.is_learned());
        assert_eq!(own.map(|param| param.count()).sum::<usize>(), published, "{backbone}");
    }
}

#[test]
fn added_attention_changes_no_detection() {
    for arch in ONE_STAGE {
        let model = small_model(&small_spec(arch));
        let before = candidates(&model);
        for &kind in &Attention::ALL[1..] {
            let attentive = model.clone().with_attention(&kind.into(), 2).unwrap();
            assert!(attentive.parameters() > model.parameters());
            assert!(candidates(&attentive) == before, "{arch} with {kind}");
        }
        let plain = AttentionSpec { start: AttentionStart::Plain, ..Attention::AcaAsa.into() };
        assert!(candidates(&model.with_attention(&plain, 2).unwrap()) != before, "{arch}");
    }
}

#[test]
fn changing_attention_keeps_the_units_that_stay() {
    let bare = small_model(&small_spec(Arch::Yolov3));
    let mut trained = bare.clone().with_attention(&Attention::Aca.into(), 2).unwrap();
    for (param, values) in trained.network.graph.params.iter().zip(&mut trained.network.weights) {
        if param.name.starts_with("attention.") {
            values.iter_mut().for_each(|value| *value += 0.01);
        }
    }
    let more = trained.clone().with_attention(&Attention::AcaAsa.into(), 3).unwrap();
    assert!(candidates(&more) == candidates(&trained) && candidates(&more) != candidates(&bare));
    let other = more.with_attention(&Attention::Cbam.into(), 4).unwrap();
    assert!(other == bare.clone().with_attention(&Attention::Cbam.into(), 4).unwrap());
    assert!(other.with_attention(&Attention::None.into(), 5).unwrap() == bare);
}

#[test]
fn new_classes_keep_the_boxes_and_the_scores_of_known_ones() {
    for arch in ONE_STAGE {
        let model = small_model(&small_spec(arch));
        let of_class = |model: &Model, class| {
            let found = candidates(model).into_iter().filter(|found| found.class == class);
            found.map(|found| (found.bounds, found.score)).collect::<Vec<_>>()
        };
        // SSD's classes share one softmax, so a third one changes the others' scores.
        let (classes, tolerance) =
            (names(&["Dog", "bird", "cat"]), if arch == Arch::Ssd { 0.05 } else { 0.0 });
        let changed = model.clone().with_classes(&classes, 2).unwrap();
        changed.validate().unwrap();
        for (old, new) in [(0, 2), (1, 0)] {
            for (old, new) in of_class(&model, old).into_iter().zip(of_class(&changed, new)) {
                assert!(
                    old.0 == new.0 && (old.1 / new.1 - 1.0).abs() <= tolerance,
                    "{arch}: {old:?}, {new:?}"
                );
            }
        }
        assert!(changed.with_classes(&model.classes, 3).unwrap() == model);
    }
}

#[test]
fn parameters_belong_to_parts() {
    let spec = ModelSpec { attention: Attention::AcaAsa, ..small_spec(Arch::Yolov3) };
    let parts = small_model(&spec).parts().unwrap();
    assert_eq!(parts["backbone.blocks.2.2.bn3.bias"], Part::EarlyBackbone);
    assert_eq!(parts["backbone.blocks.3.0.conv_dw.weight"], Part::LateBackbone);
    assert_eq!(parts["attention.1.map.weight"], Part::Attention);
    assert_eq!(parts["head.8.out.bias"], Part::Head);
}

#[test]
fn anchors_move_to_the_clusters_of_the_boxes() {
    let mut model = small_model(&small_spec(Arch::Yolov3));
    let centres: Vec<_> = (1..=9).map(|step| [(4 * step * step) as f32, 10.0 * step as f32]).collect();
    let around = |&[width, height]: &[f32; 2]| [[width - 0.25, height + 1.0], [width + 0.25, height - 1.0]];
    let sizes: Vec<_> = centres.iter().flat_map(around).chain([[0.0, 5.0], [f32::NAN, 1.0]]).collect();
    model.fit_anchors(&sizes);
    model.fit_anchors(&[]);
    let Head::Yolo(head) = &model.head else { unreachable!() };
    assert_eq!(head.levels.iter().rev().flat_map(|level| level.anchors.clone()).collect::<Vec<_>>(), centres);
}

#[test]
fn wrong_settings_are_named() {
    let fault =
        |spec: ModelSpec, classes: &[&str]| Model::build(&spec, &names(classes), 0).unwrap_err().to_string();
    assert!(fault(ModelSpec::default(), &[]).contains("classes, not 0"));
    assert!(fault(ModelSpec::default(), &["a", "a"]).contains("two classes"));
    assert!(fault(ModelSpec { size: Some([0, 64]), ..ModelSpec::default() }, &["a"]).contains("0x64"));
    assert!(fault(ModelSpec { attention_r: 0, ..ModelSpec::default() }, &["a"]).contains("ratios"));
    assert!("yolo".parse::<Arch>().unwrap_err().to_string().contains("anchor-free, ssd, yolov3"));
}

#[test]
fn haras_recipes_are_valid_settings() {
    for name in ["hara-voc07", "hara-voc12", "hara-voc07+12", "hara-voc07++12"] {
        let mut overrides = Overrides::default();
        for name in ["hara", name] {
            overrides
                .read(format!("{}/../../recipes/{name}.toml", env!("CARGO_MANIFEST_DIR")).as_ref())
                .unwrap();
        }
        let settings = overrides.apply(&Settings::default()).unwrap();
        assert_eq!((settings.batch, settings.stages.len()), (Some(2), 2), "{name}");
    }
}

#[test]
fn the_papers_recipes_are_valid_settings() {
    for name in ["li-kitti", "li-voc", "li-ssd"] {
        let mut overrides = Overrides::default();
        overrides.read(format!("{}/../../recipes/{name}.toml", env!("CARGO_MANIFEST_DIR")).as_ref()).unwrap();
        let settings = overrides.apply(&Settings::default()).unwrap();
        let frozen: Vec<_> = settings.stages.iter().map(|stage| stage.freeze).collect();
        assert_eq!(frozen, [Some(Freeze::Backbone), Some(Freeze::None)], "{name}");
    }
}

#[test]
fn the_large_recipe_has_only_dense_convolutions() {
    use foveate::train::{Overrides, Settings};

    let mut recipe = Overrides::default();
    recipe.read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../recipes/large.toml").as_ref()).unwrap();
    let model = recipe.apply(&Settings::default()).unwrap().model.build(None, 0).unwrap();
    let params = &model.network.graph.params;
    assert!(params.iter().all(|param| param.dims.len() != 3));
    // Four fusion blocks of three, two reductions, and six branches of two.
    assert_eq!(params.iter().filter(|param| param.dims == [192, 3, 3, 192]).count(), 26);
}
