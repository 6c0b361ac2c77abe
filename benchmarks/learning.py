"""Compares accuracy after equal training time: Foveate with its defaults, and Ultralytics' YOLO11n.

    python benchmarks/learning.py aquarium BCCD --yolo yolo11n.pt --minutes 15

Both start from their COCO weights, and train one after the other on the cores that this process has. Each picks its
best epoch on `val`. `foveate eval` scores both by the COCO protocol, on `test` if the dataset has it. Results are
kept under `--out`, and a second call trains only what is missing.
"""

import argparse
import csv
import json
import shutil
import subprocess
import time
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yolo

CONTENDERS = ["foveate", "yolo"]
# The fractions of the time budget at which the table shows validation AP.
MARKS = [0.25, 0.5, 1.0]


@dataclass
class Result:
    # Wall-clock time of the whole training call.
    minutes: float
    ap: float
    ap50: float
    # The minutes and AP of each validation, by the contender's own validator.
    curve: list[tuple[float, float]]


@dataclass
class Dataset:
    path: Path
    binary: str

    def run_command(self, command: str, *arguments: object) -> dict[str, Any]:
        line = [self.binary, command, str(self.path), *map(str, arguments), "--json"]
        printed: dict[str, Any] = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)
        return printed

    @cached_property
    def held_out_split(self) -> str:
        splits = self.run_command("check")["splits"]
        if not {"train", "val"} <= splits.keys():
            raise SystemExit(f"{self.path}: needs train and val splits, and has {', '.join(splits)}")
        return "test" if "test" in splits else "val"

    def evaluate(self, *source: object) -> tuple[float, float]:
        """Returns the held-out AP and AP50 of a model or a result file."""
        metrics = self.run_command("eval", *source, "--split", self.held_out_split, "--protocol", "coco")["metrics"]
        return metrics["AP"], metrics["AP50"]


def train_foveate(data: Dataset, options: argparse.Namespace, run: Path) -> Result:
    start = time.monotonic()
    data.run_command("train", "--time", f"{round(options.minutes * 60)}s", "--out", run)
    minutes = (time.monotonic() - start) / 60
    with open(run / "metrics.csv", newline="") as file:
        curve = [(float(row["seconds"]) / 60, float(row["val_map"])) for row in csv.DictReader(file) if row["val_map"]]
    return Result(minutes, *data.evaluate("--model", run), curve)


def train_yolo(data: Dataset, options: argparse.Namespace, run: Path) -> Result:
    converted, detections = run / "data", run / "detections.json"
    data.run_command("convert", converted, "--to", "yolo")
    start = time.monotonic()
    curve = yolo.train_model(options.yolo, converted / "data.yaml", options.minutes, options.yolo_size, run)
    minutes = (time.monotonic() - start) / 60
    images = converted / "images" / data.held_out_split
    yolo.write_detections(run / "weights/best.pt", images, options.yolo_size, detections)
    return Result(minutes, *data.evaluate("--detections", detections), curve)


def format_row(data: Dataset, name: str, result: Result, budget_minutes: float) -> list[str]:
    def format_best_score(mark: float) -> str:
        scores = [score for minutes, score in result.curve if mark == 1 or minutes <= mark * budget_minutes]
        return f"{100 * max(scores):.1f}" if scores else ""

    scores = [f"{result.minutes:.1f}", f"{100 * result.ap:.1f}", f"{100 * result.ap50:.1f}"]
    return [data.path.name, data.held_out_split, name, *scores, *map(format_best_score, MARKS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--yolo", type=Path, default=Path("yolo11n.pt"), help="the peer's weights")
    parser.add_argument("--yolo-size", type=int, default=640, help="the peer's input size")
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--only", nargs="*", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--again", action="store_true", help="replace the kept results of those that train")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--binary", default="target/release/foveate")
    options = parser.parse_args()
    datasets = [Dataset(path.resolve(), options.binary) for path in options.data]
    if len({data.path.name for data in datasets}) < len(datasets):
        parser.error("results are kept by the name of a dataset's directory, and two have the same name")
    if "yolo" in options.only and not options.yolo.is_file():
        parser.error(f"--yolo {options.yolo} is not a file")

    header = ["Dataset", "Split", "Contender", "Minutes", "AP", "AP50"]
    header += [f"Validation by {mark * options.minutes:g} min" for mark in MARKS]
    rows = [header, ["---"] * len(header)]
    for data in datasets:
        directory = options.out.resolve() / f"{data.path.name}-{options.minutes:g}min"
        directory.mkdir(parents=True, exist_ok=True)
        for name, train in zip(CONTENDERS, [train_foveate, train_yolo], strict=True):
            file = directory / f"{name}.json"
            if name in options.only and (options.again or not file.exists()):
                # An interrupted call may have left a partial run.
                shutil.rmtree(directory / name, ignore_errors=True)
                file.write_text(json.dumps(asdict(train(data, options, directory / name))))
            if file.exists():
                rows.append(format_row(data, name, Result(**json.loads(file.read_text())), options.minutes))
    print(*("| " + " | ".join(row) + " |" for row in rows), sep="\n")


if __name__ == "__main__":
    main()
