"""What a careful Python user would write in place of Foveate's commands, for features.py to time.

Each job imports only what it needs, and says how long it worked once that and its model were loaded.
"""

import argparse
import json
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.uint8]
Detect = Callable[[Image, bool], str]


@contextmanager
def working() -> Iterator[None]:
    wall, processor = time.perf_counter(), time.process_time()
    yield
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    print(f"worked for {wall:.4f} s, {processor:.4f} s of processor time", file=sys.stderr)


def input_size(rule: str, nominal: list[int], width: int, height: int) -> tuple[int, int]:
    if rule != "follow":
        return nominal[0], nominal[1]
    cells, aspect = nominal[0] * nominal[1] // 32**2, min(max(width / height, height / width), 8)
    short = min(max(round(math.sqrt(cells / aspect)), 1), math.isqrt(cells))
    return (cells // short * 32, short * 32) if width >= height else (short * 32, cells // short * 32)


def detector(model: Path, threads: int) -> Detect:
    """A function that gives a picture's line of JSON, and draws on the picture if asked."""
    import cv2
    import onnxruntime

    cv2.setNumThreads(threads)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    names, preprocess = json.loads(metadata["classes"]), json.loads(metadata["preprocess"])

    def detect(image: Image, draws: bool) -> str:
        height, width = image.shape[:2]
        size = input_size(preprocess["resize"], preprocess["size"], width, height)
        # The usual resize, and the cheapest: unlike Foveate's, it skips most of a large picture's pixels.
        pixels = cv2.dnn.blobFromImage(image, size=size, swapRB=True)
        boxes, scores, classes, _ = session.run(None, {"images": pixels})
        found = []
        for box, score, index in zip(boxes * ([width / size[0], height / size[1]] * 2), scores, classes, strict=True):
            found.append({"class": names[index], "score": float(score), "box": box.tolist()})
            if draws:
                (x1, y1, x2, y2), line = map(int, box), max(1, width // 320)
                cv2.rectangle(image, (x1, y1), (x2, y2), (255, 128, 0), line)
                cv2.putText(image, f"{names[index]} {score:.2f}", (x1, y1), 0, line / 4, (255, 255, 255), line)
        return json.dumps({"width": width, "height": height, "detections": found})

    return detect


def detect_pictures(options: argparse.Namespace) -> None:
    import cv2

    model, source = options.paths
    paths = sorted(source.iterdir()) if source.is_dir() else [source]
    # A picture to each thread is quicker than every thread on each picture.
    detect = detector(model, 1 if source.is_dir() else options.threads)

    def work(path: Path) -> str:
        image = cv2.imread(str(path))
        line = detect(image, bool(options.out))
        if options.out:
            options.out.mkdir(exist_ok=True)
            cv2.imwrite(str(options.out / path.name), image, [cv2.IMWRITE_JPEG_QUALITY, 90])
        return line

    with working(), ThreadPoolExecutor(options.threads) as pool:
        for line in pool.map(work, paths):
            print(line)


def detect_video(options: argparse.Namespace) -> None:
    import cv2

    model, source = options.paths
    detect = detector(model, 1)
    with working(), ThreadPoolExecutor(options.threads) as pool:
        capture, writer = cv2.VideoCapture(str(source)), None
        if options.out:
            size = [int(capture.get(side)) for side in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)]
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            writer = cv2.VideoWriter(f"{options.out}.mp4", codec, capture.get(cv2.CAP_PROP_FPS), size)
        waiting: deque[tuple[Image, Future[str]]] = deque()
        while (frame := capture.read()[1]) is not None or waiting:
            if frame is not None:
                waiting.append((frame, pool.submit(detect, frame, bool(writer))))
            if frame is None or len(waiting) > options.threads:
                drawn, line = waiting.popleft()
                print(line.result())
                if writer:
                    writer.write(drawn)
        if writer:
            writer.release()


def evaluate(options: argparse.Namespace) -> None:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with working():
        truth = COCO(options.paths[0])
        scoring = COCOeval(truth, truth.loadRes(str(options.paths[1])), "bbox")
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()


def propose(options: argparse.Namespace) -> None:
    from proposals import opencv

    with working():
        print(json.dumps(opencv(options.paths[0]).tolist()))


def main() -> None:
    jobs = {"detect": detect_pictures, "video": detect_video, "eval": evaluate, "propose": propose}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    jobs[options.job](options)


if __name__ == "__main__":
    main()
