"""Inference on images and videos."""

import errno
import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeAlias, overload

import numpy as np

from . import _native
from ._arguments import PathLike, Size, given, optional_path, paths, share, to_json
from ._detections import Detections, Frame, Original
from ._pictures import Picture, Source, held_bytes, is_many, to_source
from ._progress import Listener
from .errors import ExistingFileError, FoveateError, InvalidError

Device: TypeAlias = Literal["auto", "cpu", "cuda"]
Precision: TypeAlias = Literal["auto", "f32", "bf16", "f16", "int8"]
_Answer: TypeAlias = tuple[int, int, bytearray, bytearray, bytearray] | FoveateError

# A list is passed to the Rust library in chunks, which bounds the memory for pixel copies and other threads' latency.
_BLOCK_BYTES = 64 << 20
_BLOCK_PICTURES = 4096

# Opening the first device initialises process-wide state, so a fork must not happen during it.
_opening = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)


class Detector:
    """A model on a device. It can be shared between threads, pickled, and used after a fork.

    Args:
        model: A model file, a run directory, or the result of `train`; by default the embedded model.
        conf: The confidence threshold; by default the model's per-class thresholds, or 0.3.
        iou: The NMS IoU threshold; by default the model's.
        size: The input's longer side, or its width and height; by default the model's.
        tile: Whether to also run on overlapping tiles, for small objects in large images; by default as trained.
        tile_size: The longer side of the smallest tiles, in image pixels. It implies `tile`.
        tile_overlap: The minimum overlap of adjacent tiles, as a fraction of a tile's side. It implies `tile`.
        refine: Whether to rescore uncertain boxes with the refinement head; by default, if the model has one.
        device: `auto` selects a working GPU, or else the CPU.
        threads: CPU threads; by default one for each core.
        precision: The data type of activations.
        proposals: For `fast-rcnn` and `aod`, a file of region proposals to use instead of selective search.
        feature_cache: For the same models, a directory in which `evaluate` caches the backbone's features.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        conf: float | None = None,
        iou: float | None = None,
        size: Size | None = None,
        tile: bool | None = None,
        tile_size: int | None = None,
        tile_overlap: float | None = None,
        refine: bool | None = None,
        device: Device = "auto",
        threads: int | None = None,
        precision: Precision = "auto",
        proposals: PathLike | None = None,
        feature_cache: PathLike | None = None,
    ) -> None:
        self.conf, self.iou = share("conf", conf), share("iou", iou)
        self._is_embedded = model is None
        # `evaluate` uses this path to find the validation split of the model's run.
        self._path = None if model is None else os.path.abspath(os.fsdecode(model))
        changes = given(size=size, tile=tile, tile_size=tile_size, tile_overlap=tile_overlap)
        # As a setting, `refine` would add an untrained refinement head.
        self._changes = to_json(changes if refine or refine is None else {**changes, "refine": False})
        self._model: _native.Model = _native.load_model(optional_path(model), self._changes).wait()
        if refine and not self._model.has_second_look:
            raise InvalidError("the model has no second look; train(data, model=..., refine=True) gives it one")
        files = given(proposals=proposals, feature_cache=feature_cache)
        compute = given(device=device, threads=threads, precision=precision)
        self._options = to_json({"compute": compute, **files})
        self._session: _native.Session | None = None
        self._open()

    @property
    def classes(self) -> list[str]:
        """The class names, indexed by class id."""
        return self._model.classes

    @property
    def device(self) -> str:
        """`cpu` or `cuda`."""
        return self._open().device

    @overload
    def detect(  # type: ignore[overload-overlap]  # A path and an array are iterable too.
        self, pictures: Picture, *, conf: float | None = ..., iou: float | None = ..., bgr: bool = ...
    ) -> Detections: ...
    @overload
    def detect(
        self,
        pictures: Iterable[Picture],
        *,
        conf: float | None = ...,
        iou: float | None = ...,
        bgr: bool = ...,
        progress: bool = ...,
        return_exceptions: Literal[False] = ...,
    ) -> list[Detections]: ...
    @overload
    def detect(
        self,
        pictures: Iterable[Picture],
        *,
        conf: float | None = ...,
        iou: float | None = ...,
        bgr: bool = ...,
        progress: bool = ...,
        return_exceptions: bool,
    ) -> list[Detections | FoveateError]: ...
    def detect(
        self,
        pictures: Picture | Iterable[Picture],
        *,
        conf: float | None = None,
        iou: float | None = None,
        bgr: bool = False,
        progress: bool = True,
        return_exceptions: bool = False,
    ) -> Detections | list[Detections] | list[Detections | FoveateError]:
        """Detects the objects in an image, or in a list of images, which is faster than one call per image.

        Args:
            pictures: The image or images: a path, a file's bytes, a NumPy array, a PIL image, or a list of any of
                these. An array is `(height, width)` or `(height, width, channels)` of uint8 or uint16: greyscale or
                RGB, with or without alpha.
            conf: The confidence threshold for this call; by default the detector's.
            iou: The NMS IoU threshold for this call; by default the detector's.
            bgr: Whether arrays are in BGR channel order, as OpenCV's are.
            progress: Whether a long list shows a progress bar in terminals and notebooks.
            return_exceptions: Whether to return the exception of an unreadable image in a list, instead of raising it.
        """
        thresholds = self._thresholds(conf, iou)
        is_list = is_many(pictures)
        items: list[Any] = list(pictures) if is_list else [pictures]  # type: ignore[arg-type]
        if not is_list and isinstance(pictures, str | os.PathLike) and os.path.isdir(pictures):
            raise InvalidError(f"{os.fspath(pictures)!r} is a directory; pass foveate.list_pictures(directory)")

        classes, band = self.classes, self._model.band
        results: list[Detections | FoveateError] = []
        with Listener(progress and is_list) as listener:
            for answer in self._answers(items, bgr, thresholds, is_list and return_exceptions, listener):
                if not isinstance(answer, FoveateError):
                    results.append(_detections(answer, classes, Original(items[len(results)], bgr, band)))
                elif is_list and return_exceptions:
                    results.append(answer)
                elif is_list and not isinstance(items[len(results)], str | os.PathLike):
                    raise type(answer)(f"image {len(results)} of the list: {answer}")
                else:
                    raise answer
        return results if is_list else results[0]  # type: ignore[return-value]

    __call__ = detect

    def video(
        self,
        source: PathLike,
        *,
        track: bool = False,
        out: PathLike | None = None,
        conf: float | None = None,
        iou: float | None = None,
    ) -> Generator[Frame, None, None]:
        """Lazily yields each frame's detections, in constant memory. Requires `ffmpeg`.

        Args:
            source: A video file, `camera:0`, or a stream's URL.
            track: Whether to assign `track_ids`, which identify objects across frames.
            out: A new MP4 file for the annotated video. Leaving the loop early still finalises it.
            conf: The confidence threshold for this call; by default the detector's.
            iou: The NMS IoU threshold for this call; by default the detector's.
        """
        if out is not None and os.path.lexists(out):
            raise ExistingFileError(errno.EEXIST, "The file exists", os.fspath(out))
        classes, listener = self.classes, Listener(False)
        thresholds = self._thresholds(conf, iou)
        job = _native.detect_video(
            self._model, self._options, os.fsdecode(source), *thresholds, track, optional_path(out)
        )
        try:
            while frame := job.wait(listener):
                index, time, tracks, answer = frame
                yield Frame(index, time, _detections(answer, classes, None, tracks if track else None))
        finally:
            job.stop()
            job.wait(listener)

    def save_labels(self, results: Iterable[Detections], out: PathLike, format: str) -> None:
        """Writes this detector's results for image files as a dataset of pseudo-labels, for an annotation tool.

        Args:
            results: The results of `detect` for paths, optionally filtered.
            out: A new or empty directory, which also gets copies of the images.
            format: `voc`, `coco`, `yolo`, `kitti`, `labelme` or `cvat`.
        """
        classes, pictures = self.classes, []
        index = {name: number for number, name in enumerate(classes)}
        for found in results:
            if found.path is None or not index.keys() >= set(found.class_names):
                raise InvalidError("labels are saved from this detector's results for images that are files")
            pictures.append(
                (found.path, (found.width, found.height), [(one.box, index[one.class_name]) for one in found])
            )
        Listener(False).finish_or_save(_native.save_labels(pictures, classes, os.fsdecode(out), to_json(format)))

    def _thresholds(self, conf: float | None, iou: float | None) -> tuple[float | None, float | None]:
        return share("conf", self.conf if conf is None else conf), share("iou", self.iou if iou is None else iou)

    def _answers(
        self,
        items: list[Any],
        bgr: bool,
        thresholds: tuple[float | None, float | None],
        goes_on: bool,
        listener: Listener,
    ) -> list[_Answer]:
        """Returns a result for each item; if `goes_on` is false, only up to and including the first error."""
        session, answers = self._open(), list[_Answer]()
        queued = deque[tuple[_native.Job, list[Source | FoveateError]]]()
        blocks = _blocks(items, bgr)
        try:
            while len(answers) < len(items):
                # The next chunk is copied while this one runs.
                while len(queued) < 2 and (block := next(blocks, None)):
                    sources = [source for source in block if not isinstance(source, FoveateError)]
                    queued.append((session.detect(sources, *thresholds, not goes_on), block))
                job, block = queued.popleft()
                listener.part = (len(answers) / len(items), (len(answers) + len(block)) / len(items))
                found = iter(listener.finish(job))
                for source in block:
                    answers.append(source if isinstance(source, FoveateError) else next(found))
                    if isinstance(answers[-1], FoveateError) and not goes_on:
                        return answers
            return answers
        finally:
            for job, _ in queued:
                job.stop()

    def _open(self) -> _native.Session:
        """Returns this process's session, opening a new one after a fork or unpickling."""
        if (session := self._session) is None or session.is_inherited:
            with _opening:
                if (session := self._session) is None or session.is_inherited:
                    session = self._session = Listener(False).finish(_native.open_session(self._model, self._options))
        assert session is not None
        return session

    def __getstate__(self) -> dict[str, Any]:
        # Include the weights, as their file may change or be on another machine.
        model = None if self._is_embedded else self._model.serialise().wait()
        return {**vars(self), "_model": model, "_session": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_path": None, **state})
        job = _native.load_model(None, self._changes) if self._is_embedded else _native.parse_model(state["_model"])
        self._model = job.wait()

    def __repr__(self) -> str:
        return f"<Detector of {len(self.classes)} classes>"


def list_pictures(inputs: PathLike | Iterable[PathLike]) -> list[Path]:
    """Lists the image files that `foveate detect` would read: directories are searched recursively, in name order."""
    found: list[Path] = _native.list_pictures(paths(inputs)).wait()
    return found


def _blocks(items: list[Any], bgr: bool) -> Iterator[list[Source | FoveateError]]:
    block, held = list[Source | FoveateError](), 0
    for item in items:
        try:
            block.append(source := to_source(item, bgr))
            held += held_bytes(source)
        except InvalidError as error:
            block.append(error)
        if held >= _BLOCK_BYTES or len(block) >= _BLOCK_PICTURES:
            yield block
            block, held = [], 0
    yield block


def _detections(
    answer: tuple[int, int, bytearray, bytearray, bytearray],
    classes: list[str],
    original: Original | None,
    tracks: list[int] | None = None,
) -> Detections:
    width, height, boxes, scores, ids = answer
    path, class_ids = None, np.frombuffer(ids, np.int64)
    if original and isinstance(original.picture, str | os.PathLike):
        path = Path(os.fsdecode(original.picture))
        # An absolute path lets `plot` reload the image after the working directory changes.
        original = original._replace(picture=path.absolute())
    return Detections(
        boxes=np.frombuffer(boxes, np.float32).reshape(-1, 4),
        scores=np.frombuffer(scores, np.float32),
        class_ids=class_ids,
        class_names=[classes[index] for index in class_ids.tolist()],
        width=width,
        height=height,
        path=path,
        track_ids=None if tracks is None else np.array(tracks, np.int64),
        _original=original,
    )
