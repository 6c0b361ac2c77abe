use foveate_data::{Picture, TrainingLabels, TrainingObject};
use foveate_engine::{Builder, Output, ParameterBuffer, Window};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::network::build;
use super::*;
use crate::device::{Compute, DeviceChoice, PrecisionChoice};
use crate::inference::detector::Detector;
use crate::model::classes::numbered_classes;
use crate::model::{Model, Origin};
use crate::nn::attention::AttentionStart;
use crate::nn::backbones::{Backbone, Block, Features, add_image_input};
use crate::nn::heads::Head;
use crate::nn::heads::roi::sampler::ImageProposals;
use crate::nn::roi_settings::Baseline;
use crate::preprocess::input::PreprocessedImage;
use crate::preprocess::{Preprocess, Resize};
use crate::train::config::OptimiserConfig;
use crate::train::data_loader::TrainingBatch;
use crate::train::roi_loader::RegionBatch;
use crate::train::schedule::Position;
use crate::train::trainer::Trainer;

const CPU: Compute = Compute { device: DeviceChoice::Cpu, threads: Some(1), precision: PrecisionChoice::F32 };
const SIZE: [u32; 2] = [256, 96];
const CUES: [[u8; 3]; 4] = [[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 0]];

fn small_head(glimpses: Option<Glimpses>) -> RegionHead {
    let default = Regions::for_backbone(Backbone::MobileNetV2);
    RegionHead {
        regions: Regions { channels: 0, hidden: 48, foreground: 1, background: 1, ..default },
        glimpses,
    }
}

/// A model whose map is the image's own colours, so that no cell sees beyond itself.
fn build_local_model(head: RegionHead) -> Model {
    let mut b = Builder::new(3);
    let x = add_image_input(&mut b, [0.0; 3], [0.5; 3]);
    let window = Window { size: 4, stride: 4, pad: [0; 2] };
    let x = b.max_pool(x, window);
    let map = Block { value: b.max_pool(x, window), stride: 8, is_residual: false };
    let outputs = build(&mut b, &Features { blocks: vec![map], strides: [8, 16, 32] }, &head, CUES.len());
    Model {
        network: b.finish(&outputs).unwrap(),
        classes: numbered_classes(CUES.len()),
        head: Head::Region(head),
        preprocess: Preprocess { resize: Resize::Fit, ..Preprocess::new(SIZE) },
        thresholds: None,
        refinement_head: None,
        quantisation: None,
        origin: Origin::default(),
    }
}

/// A grey square, which is the one proposal. Its class is the colour of a bar some way to its right; a bar to its
/// left has any colour.
fn generate_cued_image(model: &Model, random: &mut ChaCha8Rng) -> (PreprocessedImage, TrainingLabels) {
    let (left, [class, decoy]) =
        (random.random_range(4..9) * 16, [(); 2].map(|()| random.random_range(0..CUES.len())));
    let colour = |x: usize| match x.wrapping_sub(left - 48) / 16 {
        0 => CUES[decoy],
        3..6 => [128; 3],
        8 => CUES[class],
        _ => [0; 3],
    };
    let pixels = (0..SIZE[0] as usize).flat_map(colour).collect::<Vec<_>>().repeat(SIZE[1] as usize);
    let mut input = model.preprocess.prepare(&Picture::from_rgb(SIZE[0], SIZE[1], pixels).unwrap()).unwrap();
    let bounds = BoundingBox::from_corner(left as f32, 24.0, 48.0, 48.0);
    input.proposals = Some([bounds].into());
    (
        input,
        TrainingLabels {
            objects: vec![TrainingObject { class, bounds, difficult: false }],
            ..TrainingLabels::default()
        },
    )
}

/// The fraction of new images whose class a trained model gets right.
fn accuracy(glimpses: Option<Glimpses>) -> f32 {
    const STEPS: u64 = 700;
    let (head, random) = (small_head(glimpses), &mut ChaCha8Rng::seed_from_u64(1));
    let mut model = build_local_model(head);
    let mut trainer = Trainer::new(&model, &CPU, false).unwrap();
    let images: Vec<_> = (0..240).map(|_| generate_cued_image(&model, random)).collect();
    let (seen, unseen) = images.split_at(120);
    for (step, batch) in (0..STEPS).zip(seen.chunks(8).cycle()) {
        let at = Position { step, stage_step: step, stage_progress: step as f64 / STEPS as f64 };
        let update = OptimiserConfig::default().step(0.005, at);
        trainer
            .train_step(&TrainingBatch::Regions(RegionBatch::new(&head, batch, None, random)), &update)
            .unwrap();
    }
    model.network.weights = trainer.training.read(ParameterBuffer::Weights).unwrap();
    let mut detector = Detector::new(model, &CPU).unwrap();
    detector.thresholds.confidence = Some(0.0);
    let is_right = |(input, labels): &&(PreprocessedImage, TrainingLabels)| {
        detector.trace(input, detector.thresholds).unwrap()[0].detection.class == labels.objects[0].class
    };
    unseen.iter().filter(is_right).count() as f32 / unseen.len() as f32
}

#[test]
fn learned_glimpses_find_a_cue_outside_the_proposal() {
    let aod = |policy| Some(Glimpses { steps: 2, policy, ..Glimpses::default() });
    let [fast, random, learned] = [None, aod(Policy::Random), aod(Policy::Learned)].map(accuracy);
    println!("Fast R-CNN {fast}, random glimpses {random}, learned glimpses {learned}");
    assert!(fast < 0.4 && learned > 0.9 && learned > random + 0.25);
}

#[test]
fn each_gradient_reaches_only_its_own_layers() {
    let mut head = small_head(Some(Glimpses { start: AttentionStart::Plain, ..Glimpses::default() }));
    (head.regions.channels, head.regions.dropout) = (5, 0.5);
    let (mut model, random) = (build_local_model(head), &mut ChaCha8Rng::seed_from_u64(1));
    // The first glimpse is zero, so only a bias wakes the units that read it.
    model.network.weights[model.network.graph.find("head.where.bias").unwrap().0].fill(0.1);
    let batch = RegionBatch::new(&head, &[generate_cued_image(&model, random)], None, random);
    for (outputs, untouched) in [(0..2, &["head.glimpse."][..]), (2..4, &["head.classes.", "head.boxes."])] {
        let mut training = Trainer::new(&model, &CPU, false).unwrap().training;
        for (number, output) in training.forward(&batch.inputs()).unwrap().into_iter().enumerate() {
            output.gradient.fill_with(|| if outputs.contains(&number) { random.random() } else { 0.0 });
        }
        training.backward().unwrap();
        let gradients =
            model.network.graph.params.iter().zip(training.read(ParameterBuffer::Gradients).unwrap());
        for (param, gradient) in gradients.filter(|(param, _)| param.role.is_learned()) {
            let is_spared = untouched.iter().any(|prefix| param.name.starts_with(prefix));
            assert_eq!(gradient.iter().all(|&value| value == 0.0), is_spared, "{outputs:?}: {}", param.name);
        }
    }
}

/// The mean ascent of the return that the loss gives to a policy of mean zero, when the true class's probability
/// is a bell of this `width` around the glimpse `best`, and its box is exact.
fn estimated_ascent(glimpses: Glimpses, best: [f32; 4], width: f32) -> Vec<f32> {
    let mut head = small_head(Some(glimpses));
    head.regions.foreground = 20_000;
    let object =
        TrainingObject { class: 0, bounds: BoundingBox::new(10.0, 10.0, 30.0, 30.0), difficult: false };
    let labels = TrainingLabels { objects: vec![object], ..TrainingLabels::default() };
    let draw = head.sample(
        &[ImageProposals { size: [50.0; 2], proposals: Vec::new(), labels }],
        &mut ChaCha8Rng::seed_from_u64(5),
    );
    let logits = |glimpse: &[f32]| {
        let distance: f32 = glimpse.iter().zip(best).map(|(own, best)| (own - best).powi(2)).sum();
        let probability = 0.999 * (-distance / (2.0 * width * width)).exp();
        [(1.0 - probability).ln(), probability.ln()]
    };
    let (scores, zeros): (Vec<_>, _) =
        (draw.offsets.chunks(4).flat_map(logits).collect(), vec![0.0; draw.offsets.len()]);
    let mut gradients = [scores.clone(), zeros.clone(), zeros.clone()];
    let rows = zeros.len() / 4;
    let mut outputs: Vec<_> = ([&scores, &zeros, &zeros].into_iter().zip(&mut gradients))
        .map(|(values, gradient)| Output {
            shape: Shape::new(rows, 1, 1, values.len() / rows),
            values,
            gradient,
        })
        .collect();
    head.loss(&mut outputs, &draw, &mut 0.4);
    (0..4).map(|part| -gradients[2].iter().skip(part).step_by(4).sum::<f32>()).collect()
}

#[test]
fn the_policy_gradient_matches_the_exact_one() {
    let (best, width, noise) = ([0.3, -0.2, 0.0, 0.1], 0.5f32, 0.2f32);
    // A bell under normal noise is a wider bell.
    let variance = width * width + noise * noise;
    let expected = 0.999
        * (width * width / variance).powi(2)
        * (-best.iter().map(|x| x * x).sum::<f32>() / (2.0 * variance)).exp();
    let exact = best.map(|best| expected * best / variance);

    let plain = Glimpses { steps: 2, weight: 1.0, baseline: Baseline::MovingAverage, ..Glimpses::default() };
    let found = estimated_ascent(plain, best, width);
    assert!(
        found.iter().zip(exact).all(|(found, exact)| (found - exact).abs() < 0.015),
        "{found:?} {exact:?}"
    );

    // Normalising the returns changes the gradient's length, but not its direction.
    let found = estimated_ascent(Glimpses { baseline: Baseline::Normalised, ..plain }, best, width);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    assert!(dot(&found, &exact) > 0.999 * (dot(&found, &found) * dot(&exact, &exact)).sqrt(), "{found:?}");
}

#[test]
fn returns_are_normalised_and_equal_ones_give_nothing() {
    let normalised = |mut returns: [f32; 2]| {
        Baseline::Normalised.subtract(&mut returns, 0.7);
        returns
    };
    assert_eq!([normalised([0.25, 0.75]), normalised([0.3; 2])], [[-1.0, 1.0], [0.0; 2]]);
}

#[test]
fn a_regions_targets_decode_to_its_object() {
    let region = Region { sample: 0, edges: [10.0, 20.0, 50.0, 45.0], limits: [100.0; 2] };
    let ground_truth = BoundingBox::new(4.0, 25.0, 61.0, 40.0);
    assert!(class_box(&region, &box_targets(&region, &ground_truth), 0).iou(&ground_truth) > 0.9999);
}

#[test]
fn images_without_proposals_or_objects_and_one_pixel_boxes_are_handled() {
    let head = small_head(Some(Glimpses { background: true, noise: 10.0, ..Glimpses::default() }));
    let (model, random) = (build_local_model(head), &mut ChaCha8Rng::seed_from_u64(1));
    let (mut trainer, mut detector) =
        (Trainer::new(&model, &CPU, false).unwrap(), Detector::new(model.clone(), &CPU).unwrap());
    detector.thresholds.confidence = Some(0.0);
    let (pixel, outside) =
        (BoundingBox::new(255.0, 95.0, 256.0, 96.0), BoundingBox::new(300.0, 0.0, 310.0, 9.0));
    for (proposals, objects) in [(vec![], vec![]), (vec![outside], vec![pixel]), (vec![pixel], vec![])] {
        let input = PreprocessedImage {
            proposals: Some(proposals.as_slice().into()),
            ..generate_cued_image(&model, random).0
        };
        assert_eq!(
            detector.trace(&input, detector.thresholds).unwrap().is_empty(),
            !proposals.contains(&pixel)
        );
        let objects =
            objects.into_iter().map(|bounds| TrainingObject { class: 1, bounds, difficult: false }).collect();
        let batch = RegionBatch::new(
            &head,
            &[(input, TrainingLabels { objects, ..TrainingLabels::default() })],
            None,
            random,
        );
        let update =
            OptimiserConfig::default().step(0.01, Position { step: 0, stage_step: 0, stage_progress: 0.5 });
        assert!(trainer.train_step(&TrainingBatch::Regions(batch), &update).unwrap().total().is_finite());
        assert!(trainer.training.gradient_norm().unwrap().is_finite());
    }
}
