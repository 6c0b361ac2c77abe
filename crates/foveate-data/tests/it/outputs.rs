//! Output directories, and what a later read makes of them.

use std::fs;

use foveate_data::files::{require_unused, write_directory};
use foveate_data::{Dataset, Format, Picture, list_pictures, tag_drawing};

use crate::support::*;

#[test]
fn a_copy_inside_its_source_counts_only_by_itself() {
    for (source_format, format) in
        Format::ALL.into_iter().flat_map(|source| Format::ALL.map(|format| (source, format)))
    {
        let directory = TestDirectory::new();
        voc_set(&voc_cat()).open().write(directory.path("set"), source_format).unwrap();
        let open = |name: &str| Dataset::open(directory.path(name)).unwrap();
        open("set").write(directory.path("set/exports/copy"), format).unwrap();
        for name in [".", "set", "set/exports"] {
            assert_eq!(
                (boxes(&open(name)), kinds(&open(name))),
                (vec![CAT.into()], vec![]),
                "{source_format} to {format}"
            );
        }
        assert_eq!(list_pictures([directory.root()]).len(), 1);

        fs::create_dir_all(directory.path("moved/exports")).unwrap();
        fs::rename(directory.path("set/exports/copy"), directory.path("moved/exports/copy")).unwrap();
        assert_eq!(boxes(&open("moved")), [CAT]);
    }
}

#[test]
fn an_interrupted_write_does_not_block_the_next_but_a_running_one_does() {
    let (source, output) = (voc_set(&voc_cat()), TestDirectory::new());
    output.file(".foveate-abc123/lock", "").file(".foveate-abc123/new/images/a.jpg", "partial");
    output.file(".foveate-def456/new/a.xml", "partial");
    source.open().write(output.root(), Format::Cvat).unwrap();
    assert_eq!((boxes(&output.open()), output.root().read_dir().unwrap().count()), (vec![CAT.into()], 2));

    let output = TestDirectory::new();
    assert!(write_directory(output.root(), |_| Ok(require_unused(output.root()).is_err())).unwrap());
}

#[test]
fn drawings_are_not_inputs_unless_they_are_all_there_is() {
    let (directory, drawing) = (voc_set(&voc_cat()), Picture::from(scene(1, 16, 16)));
    for (name, file) in
        [("drawn/a.png", drawing.to_png().unwrap()), ("JPEGImages/a-2.jpg", drawing.to_jpeg(90).unwrap())]
    {
        directory.file(name, tag_drawing(file.clone()));
        assert_eq!(Picture::open(directory.path(name)).unwrap(), Picture::decode(&file).unwrap());
    }
    let list = |name| Vec::from_iter(list_pictures([directory.path(name)]).into_iter().map(Result::unwrap));
    assert_eq!(
        [list(""), list("drawn")],
        [[directory.path("JPEGImages/a.jpg")], [directory.path("drawn/a.png")]]
    );
    assert_eq!((splits(&directory.open()), kinds(&directory.open())), (vec!["all: a".into()], vec![]));
}
