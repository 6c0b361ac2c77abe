"""Makes one input for features.py: python feature_inputs.py NAME FOLDER FOVEATE PICTURES COUNTS"""

import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

SIZES = {"vga": (640, 480), "12mp": (4032, 3024), "48mp": (8064, 6048), "720p": (1280, 720), "2160p": (3840, 2160)}
# About what phones use.
QUALITY = [cv2.IMWRITE_JPEG_QUALITY, 92]
CLASSES = ["person", "cat"]


def mosaic(pictures: Path, size: tuple[int, int]) -> NDArray[np.uint8]:
    """The pictures side by side at their own scale. Enlarging one would make it unrealistically quick to decode."""
    width, height = size
    paths = sorted(path for path in pictures.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    tiles = itertools.cycle(tile for path in paths if (tile := cv2.imread(str(path))) is not None)
    canvas, top = np.zeros((height, width, 3), np.uint8), 0
    while top < height:
        left, bottom = 0, height
        while left < width:
            tile = next(tiles)
            if min(tile.shape[1] / width, tile.shape[0] / height) > 1:
                tile = cv2.resize(tile, size, interpolation=cv2.INTER_AREA)
            tile = tile[: height - top, : width - left]
            canvas[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
            left, bottom = left + tile.shape[1], min(bottom, top + tile.shape[0])
        top = bottom
    return canvas


def labelled_set(folder: Path, picture: NDArray[np.uint8], count: int) -> None:
    """Shifted copies with arbitrary YOLO labels, which serve for timing alone."""
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    (folder / "classes.txt").write_text("\n".join(CLASSES))
    for number in range(count):
        shift = [random.randrange(side) for side in picture.shape[:2]]
        cv2.imwrite(str(folder / f"images/{number}.jpg"), np.roll(picture, shift, (0, 1)), QUALITY)
        boxes = [f"{box % 2} {random.uniform(0.2, 0.8):.3f} {random.uniform(0.2, 0.8):.3f} 0.3 0.3" for box in range(4)]
        (folder / f"labels/{number}.txt").write_text("\n".join(boxes))


def coco_results(folder: Path, count: int) -> None:
    """Seven objects of twenty classes a picture, and a hundred detections around them."""
    objects: list[dict[str, object]] = []
    results = []
    for image, _ in itertools.product(range(1, count + 1), range(7)):
        box = [random.randrange(400), random.randrange(240), random.randrange(20, 240), random.randrange(20, 240)]
        common = {"image_id": image, "category_id": random.randint(1, 20)}
        objects.append(common | {"id": len(objects) + 1, "bbox": box, "area": box[2] * box[3], "iscrowd": 0})
        for _ in range(16 if len(objects) % 7 == 0 else 14):
            near = [round(value + random.uniform(-15, 15), 1) for value in box]
            results.append(common | {"bbox": near, "score": round(random.random(), 4)})
    images = [{"id": image, "file_name": f"{image}.jpg", "width": 640, "height": 480} for image in range(1, count + 1)]
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 21)]
    folder.mkdir()
    truth = {"info": {}, "images": images, "categories": categories, "annotations": objects}
    (folder / "instances_val.json").write_text(json.dumps(truth))
    (folder / "results.json").write_text(json.dumps(results))


def video(path: Path, picture: NDArray[np.uint8], frames: int) -> None:
    """A pan across the picture, in H.264."""
    height, width = picture.shape[:2]
    command = f"ffmpeg -v error -f rawvideo -pix_fmt bgr24 -s {width}x{height} -r 30 -i - -pix_fmt yuv420p".split()
    with subprocess.Popen([*command, "-preset", "superfast", f"file:{path}"], stdin=subprocess.PIPE) as ffmpeg:
        assert ffmpeg.stdin
        ffmpeg.stdin.writelines(np.roll(picture, 4 * frame, 1).tobytes() for frame in range(frames))


def make(name: str, folder: Path, foveate: str, pictures: Path, counts: dict[str, int]) -> None:
    random.seed(0)
    path, (size, _, kind) = folder / name, name.partition("-")
    if name == "onnx":
        subprocess.run([foveate, "export", "--out", path.with_suffix(".onnx")], check=True)
    elif name == "shapes":
        subprocess.run([foveate, "shapes", path, "--pictures", str(counts[name])], check=True)
    elif kind == "results":
        coco_results(path, counts[size])
    elif kind == "set":
        labelled_set(path, mosaic(pictures, SIZES[size]), counts[size])
    elif size in ("720p", "2160p"):
        video(path.with_suffix(".mp4"), mosaic(pictures, SIZES[size]), counts[size])
    else:
        cv2.imwrite(str(path.with_suffix(".jpg")), mosaic(pictures, SIZES[size]), QUALITY)


if __name__ == "__main__":
    make(sys.argv[1], Path(sys.argv[2]), sys.argv[3], Path(sys.argv[4]), json.loads(sys.argv[5]))
