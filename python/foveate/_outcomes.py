"""The return types of `train`, `evaluate` and `check`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Scores:
    """Evaluation metrics of detections against ground truth. Every metric is from 0 to 1, and `print` shows a table."""

    protocol: str
    map: float
    """The mean over classes of the protocol's AP; NaN for a submission of unlabelled images.

    That is AP50-95 for `coco`, AP50 for `voc07` and `voc12`, and AP at moderate difficulty for `kitti`.
    """
    metrics: dict[str, float]
    """The protocol's own metrics, such as `AP50`. COCO gives -1 for a size that no object has."""
    classes: dict[str, float]
    """The AP of each class that has a ground-truth box."""
    notes: list[str]
    _table: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._table


@dataclass(frozen=True)
class Epoch:
    """One training epoch: a row of `metrics.csv`."""

    number: int
    step: int
    seconds: float
    rate: float
    """The learning rate of the epoch's last step."""
    losses: dict[str, float]
    map: float | None
    """The validation mAP, or `None` if this epoch was not validated.

    It is `Scores.map` under the run's `validation.protocol`, but without COCO's cap of 100 detections.
    """


@dataclass(frozen=True)
class Trained:
    """A finished run. It is path-like, and resolves to its model file."""

    run: Path
    model: Path
    report: Path
    epochs: int
    best_epoch: int
    seconds: float
    validation: Scores | None
    history: list[Epoch] = field(repr=False)
    stopped_early: bool = False

    def __fspath__(self) -> str:
        return os.fspath(self.model)


@dataclass(frozen=True)
class Counts:
    """A split's numbers of images, bounding boxes and background images."""

    images: int
    boxes: int
    backgrounds: int
    boxes_by_class: list[int]


@dataclass(frozen=True)
class Problem:
    """A warning or an error in a dataset: data that is corrected, is skipped, or stops processing."""

    file: str
    line: int | None
    kind: str
    severity: Literal["warning", "error"]
    message: str


@dataclass(frozen=True)
class Checked:
    """A dataset's contents and problems. `print` shows a table."""

    format: str
    classes: list[str]
    splits: dict[str, Counts]
    problems: list[Problem]
    box_sizes: list[dict[str, float] | None]
    """For each class that has boxes, their `smallest`, `median` and `largest` size: the square root of the area."""
    page: Path | None
    _table: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._table


def read_scores(fields: dict[str, Any]) -> Scores:
    if "map" not in fields:
        return Scores(fields["protocol"], float("nan"), {}, {}, [], "There are no labels, and so no score")
    metrics, classes = dict(fields["metrics"]), dict(fields["classes"])
    return Scores(fields["protocol"], fields["map"], metrics, classes, fields["notes"], fields["table"])


def read_epoch(fields: dict[str, Any]) -> Epoch:
    return Epoch(**{**fields, "losses": dict(fields["losses"])})


def read_trained(folder: Path, fields: dict[str, Any]) -> Trained:
    history = [read_epoch(epoch) for epoch in fields["history"]]
    return Trained(
        run=folder,
        model=folder / fields["model"],
        report=folder / fields["report"],
        epochs=len(history),
        best_epoch=fields["best_epoch"],
        seconds=history[-1].seconds,
        validation=fields["validation"] and read_scores(fields["validation"]),
        history=history,
        stopped_early=fields["stopped_early"],
    )


def read_checked(page: Path | None, fields: dict[str, Any]) -> Checked:
    splits = {name: Counts(**counts) for name, counts in fields["splits"].items()}
    problems = [Problem(**problem) for problem in fields["problems"]]
    return Checked(fields["format"], fields["classes"], splits, problems, fields["box_sizes"], page, fields["table"])
