//! Pooling from regions, against figures from torchvision.

use foveate_engine::{
    Builder, Conv, Input, ParameterBuffer, Pooling, Precision, ReferenceDevice, Region, RegionGrid, Shape,
    Training,
};

/// The bins of three regions of a fixed map, and a weighted sum of the map's gradient.
fn pooled(pooling: Pooling) -> (Vec<f32>, f32) {
    let mut b = Builder::new(0);
    // A layer that adds nothing, and whose weight's gradient is the map's gradient times its input.
    let (map, probe, regions) = (b.input(1), b.input(1), b.input(Region::CHANNELS));
    let nothing = b.conv("probe", probe, Conv::new(1, 1).init(foveate_engine::Init::Zero));
    let map = b.add(map, nothing);
    let bins = b.pool_regions(map, regions, None, RegionGrid { side: 2, stride: 4, pooling });
    let mut training =
        Training::new(&b.finish(&[bins]).unwrap(), Box::new(ReferenceDevice::default()), Precision::F32)
            .unwrap();

    let shape = Shape::new(2, 7, 9, 1);
    let (map, probe): (Vec<_>, Vec<_>) = (0..126).map(|i| ((i * 37 % 101 - 50) as f32, i as f32)).unzip();
    let boxes = [(0, [5.2, 3.1, 21.7, 18.3]), (1, [0.0, 0.0, 36.0, 28.0]), (1, [12.1, 9.3, 13.1, 10.3])];
    let rows = boxes.map(|(sample, edges)| Region { sample, edges, limits: [36.0, 28.0] }.to_row()).concat();
    let inputs =
        [Input::f32(shape, &map), Input::f32(shape, &probe), Input::f32(Shape::new(3, 1, 1, 7), &rows)];
    let output = training.forward(&inputs).unwrap().remove(0);
    output.gradient.iter_mut().zip(1..).for_each(|(gradient, weight)| *gradient = weight as f32);
    let values = output.values.to_vec();
    training.backward().unwrap();
    (values, training.read(ParameterBuffer::Gradients).unwrap()[0][0])
}

#[test]
fn maxima_match_roi_pool() {
    let expected = vec![50.0, 50.0, 50.0, 50.0, 48.0, 45.0, 47.0, 34.0, 28.0, 28.0, -43.0, -43.0];
    assert_eq!(pooled(Pooling::Max), (expected, 6647.0));
}

/// With `aligned=True` and `sampling_ratio=0`.
#[test]
fn aligned_means_match_roi_align() {
    let expected = [
        -5.857, -5.1998, 11.3058, 1.1581, -5.0505, 2.1395, 1.9731, -3.6828, 9.3625, 13.9875, 12.3708, 16.838,
    ];
    let (values, gradient) = pooled(Pooling::Align);
    assert!(
        values.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-3),
        "{values:?}"
    );
    assert!((gradient - 6268.33).abs() < 0.01, "{gradient}");
}

#[test]
fn any_move_gives_a_window_inside_the_image() {
    let region = Region { sample: 0, edges: [10.0, 10.0, 11.0, 11.0], limits: [40.0, 30.0] };
    for value in [0.0, 50.0, -50.0, 1e30, f32::INFINITY, f32::NEG_INFINITY, f32::NAN] {
        for change in [[value, 0.0, 0.0, value], [0.0, value, value, 0.0], [value; 4]] {
            let [x1, y1, x2, y2] = region.window(&change);
            assert!(
                x1 >= 0.0 && y1 >= 0.0 && x2 <= 40.0 && y2 <= 30.0 && x2 - x1 > 0.99 && y2 - y1 > 0.99,
                "{change:?}"
            );
        }
    }
}
