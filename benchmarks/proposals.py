"""Selective search on VOC07 test: the quality of `foveate propose`, and its speed beside OpenCV's.

pip install opencv-contrib-python-headless
python benchmarks/proposals.py VOC2007 --threads 2
"""

import argparse
import json
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import numpy.typing as npt

Boxes = npt.NDArray[np.float64]


def objects(root: Path, picture: Path) -> Iterator[tuple[str, Boxes]]:
    """The class and box of each object that is not marked difficult, in continuous pixels."""
    for item in ElementTree.parse(root / "Annotations" / f"{picture.stem}.xml").findall("object"):
        edges = [float(item.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax")]
        if item.findtext("difficult") != "1":
            yield item.findtext("name", ""), np.array(edges) - [1, 1, 0, 0]


def best_overlap(box: Boxes, boxes: Boxes) -> float:
    shared = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - shared
    return float((shared / union).max())


def quality(root: Path, pictures: list[Path], proposals: Iterable[Boxes]) -> str:
    overlaps: dict[str, list[float]] = defaultdict(list)
    counts = []
    for picture, boxes in zip(pictures, proposals, strict=True):
        counts.append(len(boxes))
        for name, box in objects(root, picture):
            overlaps[name].append(best_overlap(box, boxes))
    mabo = np.mean([np.mean(own) for own in overlaps.values()])
    recall = np.mean([np.mean(np.array(own) >= 0.5) for own in overlaps.values()])
    return f"MABO {mabo:.3f}, recall {recall:.3f}, {np.mean(counts):.0f} boxes (at most {max(counts)})"


def opencv(picture: Path) -> Boxes:
    cv2.setNumThreads(1)
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(cv2.imread(str(picture)))
    search.switchToSelectiveSearchFast()
    boxes = np.array(search.process(), dtype=np.float64)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def parse(line: bytes) -> Boxes:
    return np.array(json.loads(line)["boxes"], dtype=np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the VOC2007 folder")
    parser.add_argument("--foveate", default="target/release/foveate")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--timed", type=int, default=24, help="pictures to time both on")
    parser.add_argument("--scored", type=int, default=4952, help="pictures to score Foveate on")
    parser.add_argument("--mode", default="fast", help="Foveate's mode when scored")
    args = parser.parse_args()
    names = (args.root / "ImageSets/Main/test.txt").read_text().split()
    pictures = [args.root / "JPEGImages" / f"{name}.jpg" for name in names]
    command = [args.foveate, "propose", "--json", "--threads", str(args.threads)]

    if timed := pictures[: args.timed]:
        # OpenCV's search uses one thread, so it gets a process for each. Both times include decoding.
        with ProcessPoolExecutor(args.threads) as pool:
            start = time.perf_counter()
            theirs = list(pool.map(opencv, timed))
            middle = time.perf_counter()
        lines = subprocess.check_output([*command, *timed]).splitlines()
        seconds = [middle - start, time.perf_counter() - middle]
        for name, taken, boxes in zip(("OpenCV", "Foveate"), seconds, (theirs, map(parse, lines)), strict=True):
            print(f"{name}: {taken / len(timed) * 1e3:.1f} ms a picture; {quality(args.root, timed, boxes)}")
        print(f"{seconds[0] / seconds[1]:.1f} times as fast, on {len(timed)} pictures and {args.threads} threads")
    if scored := pictures[: args.scored]:
        with subprocess.Popen([*command, "--mode", args.mode, "--cache", *scored], stdout=subprocess.PIPE) as run:
            print(f"Foveate on {len(scored)}: {quality(args.root, scored, map(parse, run.stdout or []))}")


if __name__ == "__main__":
    main()
