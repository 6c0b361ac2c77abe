"""`--tile` on large pictures made of VOC07 test pictures, against what those give one by one.

python benchmarks/tiles.py VOC2007 [--model M] [--tile-overlap 0.25]

Flags that are not named here go to `foveate detect`.
"""

import argparse
import json
import random
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

# Columns, rows, and the side of a cell. Without one, each row is packed tight and starts at a random place.
LAYOUTS = [(2, 2, 500), (3, 3, None), (4, 4, 500), (5, 4, None), (8, 6, None)]
SAME_OBJECT = 0.5
NESTED = 0.7


@dataclass(frozen=True)
class Found:
    name: str
    score: float
    box: tuple[float, ...]

    def area(self) -> float:
        return (self.box[2] - self.box[0]) * (self.box[3] - self.box[1])

    def shared(self, other: "Found") -> float:
        """The area that both cover, if they are of one class."""
        sides = (min(self.box[at + 2], other.box[at + 2]) - max(self.box[at], other.box[at]) for at in (0, 1))
        width, height = (max(side, 0) for side in sides)
        return width * height * (self.name == other.name)

    def iou(self, other: "Found") -> float:
        return self.shared(other) / (self.area() + other.area() - self.shared(other))


def detect(command: list[str], places: list[tuple[Path, int, int]]) -> list[Found]:
    """What is found in pictures that lie at these places."""
    lines = subprocess.check_output([*command, *(path for path, _, _ in places)]).splitlines()
    return [
        Found(one["class"], one["score"], tuple(np.add(one["box"], [x, y, x, y])))
        for line, (_, x, y) in zip(lines, places, strict=True)
        for one in json.loads(line)["detections"]
    ]


def write_mosaic(
    pictures: Iterator[Path], layout: tuple[int, int, int | None], target: Path
) -> list[tuple[Path, int, int]]:
    """Writes a large picture, and gives the places of the small ones."""
    (columns, rows, cell), places, y, right = layout, [], 0, 0
    canvas = np.full((rows * 500, columns * 500 + 200, 3), 114, np.uint8)
    for _ in range(rows):
        x, tallest = 0 if cell else random.randrange(200), 0
        for _ in range(columns):
            path = next(pictures)
            image = np.asarray(cv2.imread(str(path)))
            height, width = image.shape[:2]
            canvas[y : y + height, x : x + width] = image
            places.append((path, x, y))
            x, tallest = x + (cell or width), max(tallest, cell or height)
        y, right = y + tallest, max(right, x)
    cv2.imwrite(str(target), canvas[:y, :right])
    print(f"{len(places):>2} pictures in {right}x{y}: ", end="")
    return places


def compare(expected: list[Found], found: list[Found]) -> Counter[str]:
    """Pairs boxes one to one. One that is left is a double if it too matches a paired object, and is nested if most of
    it lies in such an object, or the reverse."""
    paired: list[Found] = []
    left: list[Found] = []
    for one in found:
        best = max((own for own in expected if own not in paired), key=one.iou, default=None)
        if best and one.iou(best) > SAME_OBJECT:
            paired.append(best)
        else:
            left.append(one)
    counts = Counter({"objects": len(expected), "found": len(paired)})
    counts["sure"], counts["sure found"] = (sum(one.score >= 0.5 for one in group) for group in (expected, paired))
    for one in left:
        is_nested = any(one.shared(own) > NESTED * min(one.area(), own.area()) for own in paired)
        is_double = any(one.iou(own) > SAME_OBJECT for own in paired)
        counts["doubles" if is_double else "nested" if is_nested else "others"] += 1
    return counts


def summary(counts: Counter[str]) -> str:
    return (
        f"{counts['found']} of {counts['objects']} ({counts['found'] / max(counts['objects'], 1):.1%}), "
        f"{counts['sure found']} of the {counts['sure']} from 0.5; "
        f"{counts['doubles']} doubles, {counts['nested']} nested, {counts['others']} others"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("root", type=Path, help="the VOC2007 folder")
    parser.add_argument("--foveate", default="target/release/foveate")
    parser.add_argument("--rounds", type=int, default=2, help="mosaics of each layout")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tile-overlap")
    args, flags = parser.parse_known_args()
    tiling = ["--tile-overlap", args.tile_overlap] if args.tile_overlap else []
    names = (args.root / "ImageSets/Main/test.txt").read_text().split()
    random.seed(args.seed)
    random.shuffle(names)
    pictures = (args.root / "JPEGImages" / f"{name}.jpg" for name in names)
    command, totals = [args.foveate, "detect", "--json", *flags], Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        large = Path(folder, "large.png")
        for layout in LAYOUTS * args.rounds:
            expected = detect([*command, "--no-tile"], write_mosaic(pictures, layout, large))
            counts = compare(expected, detect([*command, "--tile", *tiling], [(large, 0, 0)]))
            print(summary(counts))
            totals += counts
    print(f"In all: {summary(totals)}")


if __name__ == "__main__":
    main()
