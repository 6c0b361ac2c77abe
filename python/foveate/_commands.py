"""Training, evaluation, dataset checks, quantisation and export. Arguments are named after the CLI flags."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypeAlias

from . import _native
from ._arguments import PathLike, Size, check_unused, class_rules, duration, given, optional_path, paths, share, to_json
from ._detector import Detector, Device, Precision
from ._outcomes import Checked, Epoch, Scores, Trained, read_checked, read_epoch, read_scores, read_trained
from ._progress import Listener
from .errors import InvalidError

Protocol: TypeAlias = Literal["voc07", "voc12", "coco", "kitti"]


def train(
    data: PathLike | Iterable[PathLike] | None = None,
    *,
    out: PathLike | None = None,
    model: PathLike | None = None,
    resume: PathLike | None = None,
    epochs: int | None = None,
    early_stop: int | None = None,
    time: str | float | timedelta | None = None,
    batch: int | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    freeze: Literal["none", "early", "backbone"] | None = None,
    seed: int | None = None,
    arch: str | None = None,
    backbone: str | None = None,
    attention: str | None = None,
    size: Size | None = None,
    tile: bool | None = None,
    refine: bool | None = None,
    keep_classes: bool | None = None,
    device: Device | None = None,
    threads: int | None = None,
    precision: Precision | None = None,
    config: PathLike | Iterable[PathLike] | None = None,
    settings: Mapping[str, object] | None = None,
    progress: bool = True,
    on_epoch: Callable[[Epoch], object] | None = None,
    **more: object,
) -> Trained:
    """Trains a detector on a labelled dataset. Unset hyperparameters are chosen from the dataset.

    Ctrl-C, or an exception from `on_epoch`, saves a checkpoint before it propagates; `resume` continues from it.

    Args:
        data: A dataset's directory, or its `data.yaml` or annotation file; several are joined.
        out: The run directory; by default a new one under `runs`.
        model: The model file or run directory to fine-tune, as `--from`; by default the embedded model.
        resume: A run directory to resume from its last checkpoint.
        early_stop: Stops after this many epochs without a better validation mAP, and keeps the best model.
            `Epoch.map` describes that metric.
        time: A time budget for the whole schedule: a string such as `15m`, seconds, or a `timedelta`.
        lr: The peak learning rate.
        weight_decay: Weight decay, on kernels only.
        freeze: The layers to freeze; `early` is the backbone through stride 8.
        tile: Whether to train on tiles of large images. The model stores the setting for inference.
        refine: Whether to train a refinement head, which rescores and adjusts uncertain bounding boxes.
        keep_classes: Whether to add the dataset's classes to the model's, instead of replacing them.
        config: TOML files of settings, such as a run's `config.toml`.
        settings: Any setting by its dotted key, as `--set`. It overrides `config`; other arguments override it.
        progress: Whether to print each epoch, and a progress bar in terminals and notebooks.
        on_epoch: Called with each finished `Epoch`, while training continues.
        more: Any other setting or table by its name, such as `cache_mb=500` or `augment={"flip": 0}`.
    """
    if out is not None and resume is not None:
        raise InvalidError("a resumed run stays in its directory; name out or resume, not both")
    named = given(data=paths(data) or None, epochs=epochs, time=duration(time), batch=batch, seed=seed)
    named |= given(early_stop=early_stop, freeze=freeze, **{"optimiser.rate": lr, "optimiser.decay": weight_decay})
    pairs = _pairs(
        settings,
        given(
            arch=arch,
            backbone=backbone,
            attention=attention,
            size=size,
            tile=tile,
            refine=refine,
            keep_classes=keep_classes,
            **more,
        )
        | named,
        model,
        given(device=device, threads=threads, precision=precision),
    )
    hear_epoch = None if on_epoch is None else lambda text: on_epoch(read_epoch(json.loads(text)))
    with Listener(progress, hear_epoch) as listener:
        job = _native.train(paths(config), pairs, optional_path(out), optional_path(resume))
        folder, summary = listener.finish_or_save(job)
    return read_trained(folder, json.loads(summary))


def evaluate(
    data: PathLike,
    model: PathLike | Detector | None = None,
    *,
    detections: PathLike | None = None,
    split: str | None = None,
    protocol: Protocol | None = None,
    rename: Mapping[str, str] | None = None,
    keep: Iterable[str] | None = None,
    submission: PathLike | None = None,
    unlabelled: PathLike | None = None,
    outside_data: bool = False,
    progress: bool = True,
    **options: Any,  # noqa: ANN401 (they are those of Detector)
) -> Scores:
    """Evaluates a model, or any tool's result files, against a dataset's ground truth.

    Args:
        data: A dataset's directory, or its `data.yaml` or annotation file.
        model: A `Detector`, whose thresholds are ignored, a model file or a run directory.
        detections: Result files to evaluate instead of a model.
        split: By default `test`, else `val`, else all images; if the model was trained on that split, the images
            that its run held out.
        protocol: The evaluation protocol, which defines mAP (see `Scores.map`); by default the dataset's.
        rename: New names for the dataset's classes; those with the same name are merged.
        keep: The only classes to evaluate, by their new names.
        submission: A new or empty directory for the detections, in the submission format of the protocol's benchmark.
        unlabelled: A directory of images to make the submission for, instead of a split.
        outside_data: Whether VOC's submission is named `comp4`.
        progress: Whether to print notes, and a progress bar in terminals and notebooks.
        options: Keyword arguments for `Detector`, such as `size` or `device`.
    """
    if detections is not None and model is not None:
        raise InvalidError("name a model or detections, not both")
    if submission is None and (unlabelled is not None or outside_data):
        raise InvalidError("unlabelled and outside_data are for a submission")
    if isinstance(model, Detector) and options:
        raise TypeError(f"a Detector has its own {', '.join(options)}")
    if detections is not None:
        options["device"] = "cpu"  # No network runs, so no GPU is opened.
    detector = model if isinstance(model, Detector) else Detector(model, **options)
    scoring = given(detections=detections, split=split, protocol=protocol, submission=submission, unlabelled=unlabelled)
    scoring |= given(outside_data=outside_data, classes=class_rules(rename, keep), model_path=detector._path)
    with Listener(progress) as listener:
        job = _native.evaluate(os.fsdecode(data), to_json(scoring), detector._model, detector._options)
        return read_scores(json.loads(listener.finish(job)))


def check(
    data: PathLike,
    *,
    out: PathLike | None = None,
    draw: int = 500,
    rename: Mapping[str, str] | None = None,
    keep: Iterable[str] | None = None,
) -> Checked:
    """Counts a dataset's images and bounding boxes, and lists every problem with its file and line.

    Args:
        data: A dataset's directory, or its `data.yaml` or annotation file.
        out: A new or empty directory for an HTML page of the images with their ground-truth boxes.
        draw: The number of images on that page.
        rename: New names for classes; those with the same name are merged.
        keep: The only classes to keep, by their new names.
    """
    if draw < 0:
        raise InvalidError(f"draw must not be negative, and is {draw}")
    job = _native.check(os.fsdecode(data), to_json(class_rules(rename, keep)), optional_path(out), draw)
    page, summary = Listener(False).finish(job)
    return read_checked(page, json.loads(summary))


def export(
    model: PathLike | None = None,
    *,
    out: PathLike,
    raw: bool = False,
    conf: float | None = None,
    force: bool = False,
    size: Size | None = None,
    classes: int | None = None,
    device: Device | None = None,
    threads: int | None = None,
    precision: Precision | None = None,
    config: PathLike | Iterable[PathLike] | None = None,
    settings: Mapping[str, object] | None = None,
    **more: object,
) -> Path:
    """Exports a model to ONNX, after verifying the file's outputs against the model's, and returns its path.

    Args:
        model: A model file, a run directory, or the result of `train`; by default the embedded model.
        out: The file to write: `.onnx`, or `.safetensors` for a Foveate model.
        raw: Whether to write the network alone, without box decoding and NMS.
        conf: The confidence threshold of the exported graph; by default the model's own.
        force: Whether to overwrite an existing file.
        size: The input's longer side, or its width and height.
        classes: The number of classes of a new model built with `arch=`.
        config: As for `train`.
        settings: As for `train`.
        more: As for `train`, such as `storage="f16"`.
    """
    if raw and conf is not None:
        raise InvalidError("a raw network reports no scores; name raw or conf, not both")
    if classes is not None and not 1 <= classes <= 65535:
        raise InvalidError(f"classes must be from 1 to 65535, not {classes}")
    target = os.fsdecode(out)
    check_unused(target, force)
    pairs = _pairs(
        settings, given(size=size, **more), model, given(device=device, threads=threads, precision=precision)
    )
    Listener(False).finish_or_save(_native.export(paths(config), pairs, classes, target, raw, share("conf", conf)))
    return Path(target)


def quantize(
    model: PathLike,
    data: PathLike,
    *,
    out: PathLike,
    split: str | None = None,
    pictures: int | None = None,
    protocol: Protocol | None = None,
    rename: Mapping[str, str] | None = None,
    keep: Iterable[str] | None = None,
    precision: Precision = "auto",
    threads: int | None = None,
    force: bool = False,
    progress: bool = True,
) -> dict[str, float]:
    """Calibrates a model for int8 on a dataset, writes it to `out`, and returns its mAP in each precision.

    Args:
        split: The split to evaluate on; by default `val`, else `test`, else all images; if the model was
            trained on that split, the images that its run held out.
        pictures: The maximum number of calibration images.
        protocol: The evaluation protocol, which defines mAP (see `Scores.map`); by default the dataset's.
        precision: The only precision to evaluate besides `f32`; by default all.
        force: Whether to overwrite an existing file.
    """
    target = os.fsdecode(out)
    check_unused(target, force)
    settings = given(
        split=split,
        pictures=pictures,
        protocol=protocol,
        precision=precision,
        threads=threads,
        classes=class_rules(rename, keep),
    )
    with Listener(progress) as listener:
        job = _native.quantize(os.fsdecode(model), os.fsdecode(data), target, to_json(settings))
        return dict(json.loads(listener.finish_or_save(job)))


def _pairs(
    settings: Mapping[str, object] | None, named: dict[str, object], model: PathLike | None, compute: dict[str, object]
) -> str:
    """Serialises the settings as JSON key-value pairs, in which a later pair overrides an earlier one."""
    start = [] if model is None else [("from", os.fsdecode(model))]
    return to_json([*given(**settings or {}).items(), *named.items(), *start, ("compute", compute)])
