use foveate_data::{ClassRules, Dataset, Format, Object, Sample};

use crate::support::*;

/// The images `a` with two boxes and `b` with none as drafts, and `c` and `d` with the same labels as ground truth.
fn create_dataset(directory: &TestDirectory) -> Dataset {
    let objects =
        voc_object("Big cat", [1, 1, 100, 50]) + &voc_object("dog", [41, 6, 60, 25]).replace("60", "60.37");
    for (id, objects) in [("a", &*objects), ("b", ""), ("c", &*objects), ("d", "")] {
        directory.picture(&format!("{id}.png")).file(&format!("{id}.xml"), voc_file(objects));
    }
    let mut data = directory.open();
    data.splits[0].samples[..2].iter_mut().for_each(|sample| sample.is_draft = true);
    data
}

fn list_draft_flags(data: &Dataset) -> Vec<bool> {
    data.splits[0].samples.iter().map(|sample| sample.is_draft).collect()
}

#[test]
fn drafts_are_recognised_in_every_format_and_after_conversion() {
    let source = TestDirectory::new();
    let original = create_dataset(&source);
    for format in Format::ALL {
        let (first, second) = (TestDirectory::new(), TestDirectory::new());
        original.write(first.root(), format).unwrap();
        let mut data = first.open();
        assert_eq!(list_draft_flags(&data), [true, true, false, false], "{format}");
        for (written, expected) in
            data.splits[0].samples[0].objects.iter().zip(&original.splits[0].samples[0].objects)
        {
            assert!(
                written.bounds.fraction_inside(&expected.bounds) == 1.0
                    && written.bounds.iou(&expected.bounds) > 0.997
            );
        }
        data.apply_class_rules(&ClassRules {
            rename: [("dog".into(), "pet".into())].into(),
            keep: Vec::new(),
        })
        .unwrap();
        data.write(second.root(), Format::Voc).unwrap();
        assert_eq!(list_draft_flags(&second.open()), [true, true, false, false], "{format}");
    }
}

#[test]
fn any_edit_makes_a_draft_ground_truth() {
    let (source, drafts) = (TestDirectory::new(), TestDirectory::new());
    create_dataset(&source).write(drafts.root(), Format::Coco).unwrap();
    let is_draft_after = |edit: fn(&mut Sample)| {
        let (mut data, edited) = (drafts.open(), TestDirectory::new());
        // Written as ground truth, the numbers are copied as another tool would copy them.
        data.splits[0].samples[0].is_draft = false;
        edit(&mut data.splits[0].samples[0]);
        data.write(edited.root(), Format::Voc).unwrap();
        list_draft_flags(&edited.open())[0]
    };
    assert!(is_draft_after(|sample| sample.objects.reverse()));
    let edits: [fn(&mut Sample); 6] = [
        |sample| sample.objects[1].bounds.x1 += 1.0,
        |sample| sample.objects[1].class = 0,
        |sample| sample.objects[1].difficult = true,
        |sample| sample.objects.truncate(1),
        |sample| sample.objects.clear(),
        |sample| sample.objects.push(Object::new(0, [1.0, 1.0, 9.0, 9.0].into())),
    ];
    assert_eq!(edits.map(is_draft_after), [false; 6]);
}

#[test]
fn a_yolo_draft_survives_a_copy_of_its_file_and_an_empty_one_ends_with_a_box() {
    let (source, drafts, labelled) = (TestDirectory::new(), TestDirectory::new(), TestDirectory::new());
    create_dataset(&source).write(drafts.root(), Format::Yolo).unwrap();
    let label = std::fs::read(drafts.path("labels/all/a.txt")).unwrap();
    labelled.picture("x.png").file("x.txt", label).file("classes.txt", "Big cat\ndog\nant");
    assert_eq!(list_draft_flags(&labelled.open()), [true]);
    assert_eq!(
        list_draft_flags(&drafts.file("labels/all/b.txt", "0 .5 .5 .2 .2").open()),
        [true, false, false, false]
    );
}
