use foveate_data::files::{safe_name, write_atomic_with};
use foveate_data::{Dataset, limits, list_pictures, terminal_safe, write_atomic};

use crate::support::*;

#[test]
fn only_the_last_extension_goes_and_a_stem_is_never_a_number() {
    let directory = TestDirectory::new();
    for name in ["0001.JPG", "1.jpeg", "a.jpg.rf.3f.jpg", "my cat.tif", "고양이.png"] {
        directory
            .picture(name)
            .file(&format!("{}.XML", name.rsplit_once('.').unwrap().0), voc_file(&voc_cat()));
    }
    let data = directory.open();
    assert_eq!(splits(&data), ["all: 0001 1 a.jpg.rf.3f my cat 고양이"]);
    assert_eq!((boxes(&data).len(), kinds(&data).len()), (5, 0));
}

#[test]
fn two_images_for_one_label_are_refused() {
    voc_set(&voc_cat()).picture("JPEGImages/a.png").assert_refused(&["a.xml", "a.jpg", "a.png"]);
}

#[test]
fn litter_is_not_data_and_a_link_loop_is_walked_once() {
    let directory = voc_set(&voc_cat());
    for name in
        ["JPEGImages/._a.jpg", "Annotations/._a.xml", "__MACOSX/JPEGImages/b.jpg", "JPEGImages/Thumbs.db"]
    {
        directory.file(name, "\0\x05\x16\x07");
    }
    #[cfg(unix)]
    std::os::unix::fs::symlink(directory.root(), directory.path("JPEGImages/loop")).unwrap();
    #[cfg(unix)]
    std::os::unix::fs::symlink("JPEGImages", directory.path("images")).unwrap();
    let data = directory.open();
    assert_eq!((splits(&data), kinds(&data)), (vec!["all: a".to_owned()], vec![]));
    let listed: Vec<_> = list_pictures([directory.root()]).into_iter().map(Result::unwrap).collect();
    assert_eq!(listed, [directory.path("JPEGImages/a.jpg")]);
    assert!(list_pictures([directory.path("absent")])[0].is_err());
}

#[test]
fn byte_order_marks_and_line_ends_change_nothing() {
    let sets = [
        ("a.xml", voc_file(&voc_object("café", [11, 6, 30, 25]))),
        ("a.txt", "\n0\t0.2 0.3  0.2 0.4 \n\n".into()),
        ("a.txt", "café 0 0 0 10 5 30 25 0 0 0 0 0 0 0\n".into()),
        ("a.json", "{\"shapes\":\n[{\"label\": \"café\", \"points\": [[10, 5], [30, 25]]}]}".into()),
    ];
    let savers: [fn(&str) -> Vec<u8>; 5] = [
        |text| format!("\u{feff}{text}").into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replace('\n', "\r").into(),
    ];
    for ((name, text), save) in sets.iter().flat_map(|set| savers.map(|save| (set, save))) {
        let directory = TestDirectory::new();
        directory.picture("a.jpg").file(name, save(text)).file("classes.txt", save("café\n"));
        assert_eq!(boxes(&directory.open()), ["café 10 5 30 25"], "{text}");
    }
}

#[test]
fn xml_is_read_in_its_declared_encoding_and_nothing_is_guessed() {
    let text = voc_file(&voc_object("café", [11, 6, 30, 25]));
    let latin = encoding_rs::WINDOWS_1252.encode(&text).0;
    let directory = voc_set("");
    directory.file("Annotations/a.xml", [b"<?xml version='1.0' encoding='ISO-8859-1'?>", &*latin].concat());
    assert_eq!(directory.open().classes, ["café"]);
    directory.file("Annotations/a.xml", latin).assert_refused(&["a.xml:2", "UTF-8"]);
}

#[test]
fn nesting_entities_and_file_size_are_bounded() {
    voc_set(&"<a>".repeat(100_000)).assert_refused(&["a.xml", "limit of 128"]);
    let deep = format!("{{\"shapes\": [], \"x\": {}{}}}", "[".repeat(200), "]".repeat(200));
    TestDirectory::new().picture("a.jpg").file("a.json", deep).assert_refused(&["a.json", "limit of 128"]);
    let deep = format!("train: .\nnames: [a]\nx: {}{}", "[".repeat(200), "]".repeat(200));
    TestDirectory::new().file("data.yaml", deep).assert_refused(&["data.yaml", "bad YAML"]);

    let levels =
        (1..30).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9)));
    let laughs = format!("train: .\nnames: [a]\na0: &a0 [x]\n{}", levels.collect::<String>());
    TestDirectory::new().file("data.yaml", laughs).assert_refused(&["data.yaml", "bad YAML"]);

    let directory = voc_set("");
    let entity = format!(
        "<!DOCTYPE a [<!ENTITY name SYSTEM 'name.txt'>]>{}",
        voc_file(&voc_object("&name;", [1, 1, 9, 9]))
    );
    directory
        .file("Annotations/name.txt", "cat")
        .file("Annotations/a.xml", entity)
        .assert_refused(&["a.xml", "entity"]);

    let file = std::fs::File::options().write(true).open(directory.path("Annotations/a.xml")).unwrap();
    file.set_len(limits::LABEL_BYTES + 1).unwrap();
    directory.assert_refused(&["a.xml", "67108865", "67108864"]);
}

#[test]
fn too_many_classes_are_refused() {
    let names: String = (0..=limits::CLASSES).map(|index| format!("c{index}\n")).collect();
    let directory = TestDirectory::new();
    directory
        .picture("a.jpg")
        .file("a.txt", "0 .5 .5 .1 .1")
        .file("classes.txt", names)
        .assert_refused(&["limit of 65535"]);
}

#[test]
fn a_directory_without_labels_says_so() {
    TestDirectory::new().picture("a.jpg").assert_refused(&["labels found"]);
    assert!(Dataset::open("no such folder").unwrap_err().to_string().starts_with("no such folder: "));
}

#[test]
fn terminals_get_no_control_codes_and_names_stay_in_their_directory() {
    assert_eq!(terminal_safe("a\u{1b}[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    let problem = voc_set(&voc_object("a\u{1b}\nb", [5, 5, 5, 5])).open().problems[0].to_string();
    assert!(!problem.contains(char::is_control), "{problem}");
    assert_eq!(["../a", "..", "", "C:\\a"].map(safe_name), ["_.._a", "_..", "_", "C__a"]);
}

#[test]
fn a_failed_write_leaves_the_old_file_whole() {
    let directory = TestDirectory::new();
    write_atomic(directory.path("new/a.txt"), "old").unwrap();
    let failure = write_atomic_with(directory.path("new/a.txt"), |file| {
        file.write_all(&[0; 100_000])?;
        Err(std::io::ErrorKind::StorageFull.into())
    });
    assert!(failure.unwrap_err().to_string().contains("a.txt"));
    assert_eq!(std::fs::read_to_string(directory.path("new/a.txt")).unwrap(), "old");
    assert_eq!(directory.path("new").read_dir().unwrap().count(), 1);
}
