//! Showing what attention units do.

use foveate::{Arch, Attention, AttentionMap, Compute, Explainer, ModelSpec, Picture, Resize};

use crate::networks::{small_model, small_spec};

#[test]
fn each_units_gate_is_reported_with_its_layer() {
    let bare = small_model(&small_spec(Arch::AnchorFree));
    assert!(Explainer::new(&bare, &Compute::default()).is_err());
    let mut model = bare.with_attention(&Attention::AcaAsa.into(), 0).unwrap();
    for name in ["attention.1.map.bias", "attention.3.domain.gate.bias"] {
        model.network.weights[model.network.graph.find(name).unwrap().0][0] = 3f32.ln();
    }
    let image = Picture::from_rgb(9, 5, vec![100; 135]).unwrap();
    let explanation = Explainer::new(&model, &Compute::default()).unwrap().explain(&image).unwrap();

    let [map] = &explanation.maps[..] else { panic!("{:?}", explanation.maps) };
    assert_eq!(map.cells, [8, 4]);
    assert_eq!(map.layer, "neck.lateral.8");
    assert!(map.gains.iter().all(|gain| (gain - 1.5).abs() < 1e-4));
    let percents: Vec<_> = explanation.balances.iter().map(|unit| (unit.maximum * 100.0).round()).collect();
    assert_eq!(percents, [50.0, 75.0, 50.0, 50.0]);
    assert_eq!(explanation.balances[1].layer, "neck.top_down.8.0.pw");
}

#[test]
fn a_map_is_drawn_where_the_image_lies_in_the_input() {
    let mut model = small_model(&ModelSpec { attention: Attention::AcaAsa, ..small_spec(Arch::AnchorFree) });
    model.preprocess.resize = Resize::Letterbox;
    // A square image takes the middle half of the input, which is columns 2 to 5 of the map's 8.
    let image = Picture::from_rgb(4, 4, vec![100; 48]).unwrap();
    let gains = [1.0, 1.0, 0.0, 1.0, 1.0, 2.0, 1.0, 1.0].repeat(4);
    let map = AttentionMap { layer: String::new(), cells: [8, 4], gains };
    let explainer = Explainer::new(&model, &Compute::default()).unwrap();
    let drawing = explainer.draw(&image, &model.preprocess.prepare(&image).unwrap(), &map).unwrap();
    let redness = |x| drawing.as_image().get_pixel(x, 1).0[0].cmp(&100) as i8;
    assert_eq!([0, 1, 2, 3].map(redness), [-1, 0, 0, 1]);
}
