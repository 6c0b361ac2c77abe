import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import supervision
from conftest import CAT, QUICK, QUICK_FLAGS, SAMPLES, as_f32, assert_same, command, command_json
from PIL import Image

import foveate
from foveate import Detector, errors

RGB = np.asarray(Image.open(CAT).resize((180, 120)))


def as_file(image: Image.Image, form: str = "PNG", **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def test_a_file_gives_what_the_command_prints(detector: Detector) -> None:
    found, printed = detector.detect(CAT), command_json("detect", CAT, *QUICK_FLAGS)
    assert (found.boxes.dtype, found.scores.dtype, found.class_ids.dtype) == (np.float32, np.float32, np.int64)
    assert len(found) > 1
    assert found.class_names == [detector.classes[index] for index in found.class_ids]
    assert found.to_dict() == as_f32(printed)
    for same in [str(CAT), CAT.read_bytes(), bytearray(CAT.read_bytes()), memoryview(CAT.read_bytes())]:
        assert_same(detector(same), found)


def test_arrays_in_any_layout_give_what_their_file_gives(detector: Detector) -> None:
    expected = detector.detect(as_file(Image.fromarray(RGB)))
    bgr = RGB[..., ::-1].copy()
    spaced = np.repeat(RGB, 2, axis=1)[:, ::2]
    planar = RGB.transpose(2, 0, 1).copy().transpose(1, 2, 0)
    opaque = np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)])
    deep = RGB.astype(np.uint16) * 257
    for array in [RGB, bgr[..., ::-1], spaced, planar, np.asfortranarray(RGB), opaque, deep]:
        assert_same(detector.detect(array), expected)
    assert_same(detector.detect(bgr, bgr=True), expected)
    assert_same(detector.detect(opaque[..., [2, 1, 0, 3]], bgr=True), expected)
    assert_same(detector.detect((RGB.astype(np.uint16) * 256).astype(">u2")), detector(RGB.astype(np.uint16) * 256))
    grey = RGB[..., 1]
    for array in [grey, grey[..., None]]:
        assert_same(detector.detect(array), detector.detect(np.dstack([grey] * 3)))


@pytest.mark.parametrize(
    ("picture", "kind", "cause"),
    [
        (RGB / 255, TypeError, "not float64"),
        (RGB.astype(np.int64), TypeError, "not int64"),
        (RGB[None], ValueError, r"list\(array\)"),
        (RGB.transpose(2, 0, 1), ValueError, "channels first"),
        (RGB[:0], ValueError, r"not \(0, 180, 3\)"),
        (None, TypeError, "not NoneType"),
        ([CAT, 7], TypeError, "not int"),
        (b"text", ValueError, "not a JPEG"),
        ([RGB, b""], ValueError, "image 1 of the list: the file is empty"),
        ("absent.jpg", FileNotFoundError, "absent.jpg"),
        (".", ValueError, "list_pictures"),
    ],
)
def test_bad_pictures_are_refused(detector: Detector, picture: object, kind: type[Exception], cause: str) -> None:
    with pytest.raises(kind, match=cause) as caught:
        detector.detect(picture)
    assert kind is TypeError or isinstance(caught.value, foveate.FoveateError)


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"model": "absent"}, FileNotFoundError, "absent"),
        ({"model": CAT}, ValueError, "not a whole safetensors file"),
        ({"model": 3}, TypeError, "not int"),
        ({"conf": 50}, ValueError, "conf must be from 0 to 1"),
        ({"iou": "high"}, TypeError, "iou must be a number"),
        ({"device": "tpu"}, ValueError, "cuda"),
        ({"threads": 0}, ValueError, "threads"),
        ({"threads": "2"}, TypeError, "threads"),
        ({"size": 8}, ValueError, "from 32"),
    ],
)
def test_bad_options_are_refused(options: dict[str, object], kind: type[Exception], cause: str) -> None:
    with pytest.raises(kind, match=cause):
        Detector(**options)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_a_pil_image_gives_what_its_file_gives(detector: Detector, mode: str) -> None:
    image = (
        Image.fromarray(RGB[..., 1].astype(np.uint16) * 250) if mode == "I;16" else Image.fromarray(RGB).convert(mode)
    )
    if mode.endswith("A"):
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    keys = {"P": 3, "L": 120, "RGB": tuple(RGB[0, 0].tolist())}
    file = as_file(image, **({"transparency": keys[mode]} if mode in keys else {}))
    found, expected = detector.detect(Image.open(io.BytesIO(file)), conf=0.005), detector.detect(file, conf=0.005)
    assert_same(found, expected)
    assert np.array_equal(found[:0].plot(), expected[:0].plot())


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr", "HSV", "LAB", "RGBX", "RGBa", "La", "PA", "I", "F", "I;16B"])
def test_other_pil_modes_keep_their_look(detector: Detector, mode: str) -> None:
    image = Image.fromarray(RGB).convert({"La": "LA", "PA": "P", "RGBa": "RGBA", "I": "L", "F": "L"}.get(mode, "RGB"))
    if mode == "I;16B":
        image = image.convert("L")
        changed = Image.frombytes(mode, image.size, (np.asarray(image).astype(np.uint16) * 257).astype(">u2").tobytes())
    else:
        changed = image.convert(mode)
    seen = detector.detect(changed)[:0].plot()
    assert np.abs(seen.astype(int) - np.asarray(image.convert("RGB"))).mean() < 2


@pytest.mark.parametrize("form", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_turns_a_pil_image_as_it_does_the_file(
    detector: Detector, form: str, orientation: int
) -> None:
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = as_file(Image.fromarray(RGB), form, exif=exif, lossless=True)
    found, expected = detector.detect([Image.open(io.BytesIO(file)), file])
    assert (found.width, found.height) == ((120, 180) if orientation > 4 else (180, 120))
    # Two JPEG decoders round differently.
    assert np.abs(found[:0].plot().astype(int) - expected[:0].plot()).mean() <= (1 if form == "JPEG" else 0)


def test_a_list_gives_each_result_in_order(detector: Detector, monkeypatch: pytest.MonkeyPatch) -> None:
    pictures = [*SAMPLES, RGB, CAT.read_bytes(), Image.fromarray(RGB[::-1])] * 3
    expected = [detector.detect(picture) for picture in pictures[:6]] * 3
    for block_bytes in [1 << 30, 50_000]:
        monkeypatch.setattr("foveate._detector._BLOCK_BYTES", block_bytes)
        for found, alone in zip(detector.detect(iter(pictures)), expected, strict=True):
            assert_same(found, alone)
    assert detector.detect([]) == []
    assert foveate.list_pictures(CAT.parent) == SAMPLES


def test_bad_pictures_of_a_list_can_stay_in_their_places(detector: Detector) -> None:
    cut = Image.open(io.BytesIO(CAT.read_bytes()[:5000]))
    results = detector.detect(["absent.jpg", CAT, RGB[:0], cut, b"?", CAT], return_exceptions=True)
    found, invalid = foveate.Detections, errors.InvalidError
    assert [type(result) for result in results] == [errors.MissingFileError, found, invalid, invalid, invalid, found]
    assert pickle.loads(pickle.dumps(results[0])).filename == "absent.jpg"


def test_tiles_are_those_of_the_command_and_survive_a_pickle(detector: Detector) -> None:
    tiled = pickle.loads(pickle.dumps(Detector(tile_size=256, tile_overlap=0.3, **QUICK)))
    printed = command_json("detect", CAT, "--tile-size", 256, "--tile-overlap", 0.3, *QUICK_FLAGS)
    assert tiled.detect(CAT).to_dict() == as_f32(printed) != detector.detect(CAT).to_dict()
    assert_same(tiled.detect(CAT.read_bytes()), tiled.detect(CAT))


def test_saved_labels_are_those_of_the_command(detector: Detector) -> None:
    detector.save_labels(detector.detect(SAMPLES), "ours", "yolo")
    command("detect", *SAMPLES, "--save-labels", "yolo", "--out", "theirs", *QUICK_FLAGS)
    ours, theirs = ({file.name: file.read_text() for file in Path(root).rglob("*.txt")} for root in ["ours", "theirs"])
    assert ours == theirs and ours["cat.txt"]
    with pytest.raises(ValueError, match="images that are files"):
        detector.save_labels([detector.detect(RGB)], "other", "yolo")


def test_thresholds_apply_to_one_call(detector: Detector) -> None:
    found = detector.detect(CAT)
    least = float(found.scores[:2].mean())
    assert_same(detector.detect(CAT, conf=least), found[found.scores >= least])
    assert len(detector.detect(CAT, iou=1)) > len(found) == len(detector.detect(CAT))


def test_results_are_indexed_and_iterated(detector: Detector) -> None:
    found = detector.detect(CAT)
    assert list(found)[-1] == found[-1] == found[np.int64(len(found) - 1)]
    assert found[0] == (tuple(found.boxes[0]), found.scores[0], found.class_ids[0], found.class_names[0], None)
    assert list(found[[1, 0]]) == [found[1], found[0]]
    nothing = detector.detect(CAT, conf=1)
    assert (nothing.boxes.shape, nothing.class_names, len(nothing[[]])) == ((0, 4), [], 0)
    assert repr(nothing) == "<Detections in 451x300: nothing>"


def test_drawings_are_those_of_the_command(detector: Detector) -> None:
    Image.fromarray(RGB).save("cat.png")
    command("detect", "cat.png", "--out", "drawn", *QUICK_FLAGS)
    expected = np.asarray(Image.open("drawn/cat.png"))
    assert not np.array_equal(expected, RGB)
    for found in [detector.detect("cat.png"), detector.detect(RGB[..., ::-1], bgr=True)]:
        assert np.array_equal(found.plot(), expected)
        assert np.array_equal(found.plot(bgr=True), expected[..., ::-1])
    with pytest.raises(FileExistsError):
        found.save("cat.png")
    found.save("cat.png", force=True)
    assert np.array_equal(Image.open("cat.png"), expected)


def test_a_notebook_gets_a_small_drawing(detector: Detector) -> None:
    shown = Image.open(io.BytesIO(detector.detect(np.tile(RGB, (10, 10, 1)))._repr_jpeg_()))
    assert (shown.format, shown.size) == ("JPEG", (1024, 683))


def test_supervision_takes_the_boxes(detector: Detector) -> None:
    found = detector.detect(RGB)
    theirs = found.to_supervision()
    assert np.array_equal(theirs.xyxy, found.boxes) and np.array_equal(theirs.confidence, found.scores)
    assert (theirs.class_id.tolist(), theirs["class_name"].tolist()) == (found.class_ids.tolist(), found.class_names)
    assert not np.array_equal(supervision.LabelAnnotator().annotate(RGB.copy(), theirs), RGB)
    assert len(supervision.Detections.merge([theirs, found[:0].to_supervision()])) == len(found)


def test_a_pickle_needs_no_model_file(detector: Detector) -> None:
    path = foveate.export(out="model.safetensors")
    own = Detector(path, **QUICK)
    Path(path).unlink()
    for original in [own, detector]:
        assert_same(pickle.loads(pickle.dumps(original)).detect(CAT), detector.detect(CAT))
    assert len(pickle.dumps(detector)) < 2000
    assert_same(pickle.loads(pickle.dumps(detector.detect(RGB))), detector.detect(RGB))
