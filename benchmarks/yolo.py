"""Ultralytics' YOLO as a peer, through its documented Python interface and offline.

Ultralytics and its weights are under AGPL-3.0. Install the package yourself, and pass the path of its weights.
"""

import csv
import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ultralytics import YOLO


def load_model(weights: Path) -> "YOLO":
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    import ultralytics

    ultralytics.settings.update(sync=False)
    # For a name that is not a file, Ultralytics would try a download.
    return ultralytics.YOLO(weights.resolve(strict=True))


def export_onnx(weights: Path, width: int, height: int, output_directory: Path) -> Path:
    """Writes the network with a fixed input and without NMS, and returns the file's path."""
    copy = Path(shutil.copy(weights, output_directory))
    return Path(load_model(copy).export(format="onnx", imgsz=(height, width), device="cpu"))


def train_model(weights: Path, config: Path, minutes: float, size: int, run: Path) -> list[tuple[float, float]]:
    """Fine-tunes on the dataset of `config`, and returns the minutes and validation AP of each epoch.

    Short CPU runs have few steps. So the batch is 8 with no gradient accumulation, and there is no warm-up.
    """
    model = load_model(weights)
    import torch

    # By default Ultralytics leaves one core unused.
    thread_count = len(os.sched_getaffinity(0))
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(thread_count))
    schedule = {"time": minutes / 60, "batch": 8, "nbs": 8, "warmup_epochs": 0}
    output = {"project": run.parent.resolve(), "name": run.name, "exist_ok": True, "plots": False}
    model.train(data=config, imgsz=size, device="cpu", cache="ram", **schedule, **output)
    with open(run / "results.csv", newline="") as file:
        return [(float(row["time"]) / 60, float(row["metrics/mAP50-95(B)"])) for row in csv.DictReader(file)]


def write_detections(weights: Path, image_directory: Path, size: int, output: Path) -> None:
    """Writes COCO results, down to the confidence threshold of Ultralytics' own validation."""
    detections = []
    for result in load_model(weights).predict(image_directory, imgsz=size, conf=0.001, device="cpu", stream=True):
        image = {"image_id": Path(result.path).stem}
        for x1, y1, x2, y2, score, index in result.boxes.data.tolist():
            box = [x1, y1, x2 - x1, y2 - y1]
            category = {"category_id": int(index), "category_name": result.names[int(index)]}
            detections.append(image | category | {"bbox": box, "score": score})
    output.write_text(json.dumps(detections))
