"""Check exported models against `foveate detect`, with onnx.checker, ONNX Runtime and OpenCV."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

CONFIDENCE = 0.1
PIXEL_TOLERANCE = 0.5
SCORE_TOLERANCE = 0.001
# The shapes, as width over height, in which a model that follows gets every picture.
ASPECTS = (4 / 3, 9 / 16, 1.0)
BRIEF_TRAINING = ["--backbone", "resnet18", "--size", "128x96", "--epochs", "2", "--set", "validation.enabled=false"]
SMALL_REGIONS = ["--set", "model.pretrained=false", "--set", "regions.proposals=20", "--set", "regions.hidden=16"]


def foveate(program: Path, *arguments: object) -> str:
    command = [str(part) for part in (program, *arguments, "--device", "cpu", "--precision", "f32")]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def open_checked(path: Path) -> onnxruntime.InferenceSession:
    onnx.checker.check_model(path, full_check=True)
    header = onnx.load(path)
    assert header.ir_version == onnx.helper.find_min_ir_version_for(header.opset_import), header.ir_version
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def input_sizes(session: onnxruntime.InferenceSession) -> list[tuple[int, int]]:
    """The widths and heights to try, by the rule in docs/export.md."""
    preprocess = json.loads(session.get_modelmeta().custom_metadata_map["preprocess"])
    width, height = preprocess["size"]
    if preprocess["resize"] != "follow":
        return [(width, height)]
    cells, sizes = width * height // 32**2, []
    for aspect in ASPECTS:
        short = max(1, min(int(math.sqrt(cells / max(aspect, 1 / aspect)) + 0.5), math.isqrt(cells)))
        sides = 32 * (cells // short), 32 * short
        sizes.append(sides if aspect >= 1 else sides[::-1])
    return sizes


def write_inputs(pictures: Path, size: tuple[int, int], folder: Path) -> tuple[list[Path], NDArray[np.float32]]:
    """The images as PNG files of the input's size, so that no decoder or resizer takes part, and as a batch."""
    images = [cv2.imread(str(path)) for path in sorted(pictures.iterdir()) if path.suffix in (".jpg", ".jpeg", ".png")]
    resized = [cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in images if image is not None]
    paths = [folder / f"{number}.png" for number in range(len(resized))]
    for path, image in zip(paths, resized, strict=True):
        cv2.imwrite(str(path), image)
    return paths, np.stack(resized)[..., ::-1].transpose(0, 3, 1, 2).astype(np.float32, order="C")


def compare_detections(session: onnxruntime.InferenceSession, feed: dict[str, object], lines: list[str]) -> bool:
    names = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    boxes, scores, classes, pictures = session.run(None, feed)
    pixel_errors, score_errors = [], []
    for picture, line in enumerate(lines):
        for expected in json.loads(line)["detections"]:
            is_candidate = (pictures == picture) & (classes == names.index(expected["class"]))
            distances = np.where(is_candidate, np.abs(boxes - expected["box"]).max(axis=1), np.inf)
            pixel_errors.append(distances.min())
            score_errors.append(abs(scores[distances.argmin()] - expected["score"]))
    pixels, score = max(pixel_errors, default=np.inf), max(score_errors, default=np.inf)
    print(
        f"  ONNX Runtime: {len(boxes)} boxes for {len(pixel_errors)}, off by {pixels:.2g} px and {score:.2g} in score"
    )
    return bool(len(boxes) == len(pixel_errors) and pixels <= PIXEL_TOLERANCE and score <= SCORE_TOLERANCE)


def compare_raw(path: Path, pictures: Path) -> bool:
    session, network = open_checked(path), cv2.dnn.readNetFromONNX(str(path))
    [size] = input_sizes(session)
    _, batch = write_inputs(pictures, size, path.parent)
    network.setInput(batch)
    found = network.forward([output.name for output in session.get_outputs()])
    error = max(np.abs(a - b).max() for a, b in zip(session.run(None, {"images": batch}), found, strict=True))
    print(f"  OpenCV: raw outputs off by {error:.2g}")
    return bool(error <= 0.01)


def region_feed(
    program: Path, session: onnxruntime.InferenceSession, path: Path, pixels: NDArray[np.float32]
) -> dict[str, object]:
    """A region detector's inputs for one image."""
    metadata = session.get_modelmeta().custom_metadata_map
    settings, fill = json.loads(metadata["head"])["region"]["regions"], json.loads(metadata["preprocess"])["fill"]
    search = ["propose", str(path), "--json", "--mode", settings["search"], "--top", str(settings["proposals"])]
    boxes, (height, width) = json.loads(subprocess.check_output([program, *search]))["boxes"], pixels.shape[1:]
    padded = np.pad(pixels, [(0, 0), (0, -height % 32), (0, -width % 32)], constant_values=fill)
    return {"images": padded[None], "proposals": np.array(boxes, "f4"), "size": np.array([width, height], "f4")}


def compare_at(
    size: tuple[int, int], program: Path, session: onnxruntime.InferenceSession, pictures: Path, model: Path
) -> bool:
    paths, batch = write_inputs(pictures, size, model.parent)
    lines = foveate(program, "detect", *paths, "--model", model, "--json", "--conf", CONFIDENCE).splitlines()
    if len(session.get_inputs()) == 1:
        return compare_detections(session, {"images": batch}, lines)
    feeds = [region_feed(program, session, path, pixels) for path, pixels in zip(paths, batch, strict=True)]
    found = [(feed, line) for feed, line in zip(feeds, lines, strict=True) if json.loads(line)["detections"]]
    return bool(found) and all(compare_detections(session, feed, [line]) for feed, line in found)


def check(program: Path, pictures: Path, source: list[str], folder: Path) -> bool:
    """Checks both exports of the model that the arguments `source` name."""
    print(" ".join(source) or "the embedded model")
    model, whole, raw = folder / "model.safetensors", folder / "model.onnx", folder / "raw.onnx"
    foveate(program, "export", *source, "--out", model)
    foveate(program, "export", model, "--out", whole, "--conf", CONFIDENCE)
    foveate(program, "export", model, "--out", raw, "--raw")
    session = open_checked(whole)
    results = [compare_at(size, program, session, pictures, model) for size in input_sizes(session)]
    if len(session.get_inputs()) == 1:
        results.append(compare_raw(raw, pictures))
    else:
        open_checked(raw)
    return all(results)


def usual_sources(program: Path, folder: Path) -> list[list[str]]:
    """The embedded model, also at a fixed size, and region detectors that have trained for a few steps, since
    with random weights their scores would tie."""
    subprocess.run([program, "shapes", folder / "shapes", "--pictures", "8"], check=True, stdout=subprocess.DEVNULL)
    runs = [folder / "fast-rcnn", folder / "aod"]
    for run in runs:
        foveate(program, "train", folder / "shapes", "--arch", run.name, "--out", run, *BRIEF_TRAINING, *SMALL_REGIONS)
    return [[], ["--size", "416x320"], *([str(run)] for run in runs)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the foveate binary")
    parser.add_argument("pictures", type=Path, help="a directory of images in which the models find something")
    parser.add_argument("models", nargs="*", help="by default the embedded model, and small region detectors")
    arguments = parser.parse_args()
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        for source in [[model] for model in arguments.models] or usual_sources(arguments.program, Path(folder)):
            passed &= check(arguments.program, arguments.pictures, source, Path(tempfile.mkdtemp(dir=folder)))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
