"""The detections of one image or video frame."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arguments import PathLike, check_unused, given
from ._pictures import Picture, to_source
from .errors import InvalidError

if TYPE_CHECKING:
    import supervision

_NOTEBOOK_SIDE = 1024
_FORMS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg"}


class Detection(NamedTuple):
    """One detection: its bounding box, confidence score, class and optional track ID."""

    box: tuple[float, float, float, float]
    score: float
    class_id: int
    class_name: str
    track_id: int | None = None


class Original(NamedTuple):
    """A reference to the source image, which is decoded on demand so that results do not retain pixels."""

    picture: Picture
    bgr: bool
    band: tuple[int, int]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """An image's detections, in descending order of confidence. Supports `len`, iteration and NumPy indexing."""

    boxes: NDArray[np.float32]
    """`(n, 4)`: bounding boxes as x1, y1, x2, y2, in pixels of the image after EXIF orientation."""
    scores: NDArray[np.float32]
    """`(n,)`: confidence scores from 0 to 1."""
    class_ids: NDArray[np.int64]
    """`(n,)`: indices into the detector's `classes`."""
    class_names: list[str]
    """The class name of each box."""
    width: int
    height: int
    path: Path | None
    """The image file, if the input was a path."""
    track_ids: NDArray[np.int64] | None
    """`(n,)`: track IDs, in a video processed with `track=True`."""
    _original: Original | None

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        boxes = [(x1, y1, x2, y2) for x1, y1, x2, y2 in self.boxes.tolist()]
        tracks = [None] * len(self) if self.track_ids is None else self.track_ids.tolist()
        return map(Detection, boxes, self.scores.tolist(), self.class_ids.tolist(), self.class_names, tracks)

    @overload
    def __getitem__(self, index: int) -> Detection: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any]) -> "Detections": ...
    def __getitem__(self, index: int | slice | Sequence[int] | NDArray[Any]) -> "Detection | Detections":
        rows: Any = np.arange(len(self))[index if isinstance(index, int | slice) else _selection(index)]
        if rows.ndim == 0:
            return next(iter(self[[int(rows)]]))
        names = [self.class_names[row] for row in rows]
        return dataclasses.replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            class_ids=self.class_ids[rows],
            class_names=names,
            track_ids=None if self.track_ids is None else self.track_ids[rows],
        )

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name!r}" for name, count in Counter(self.class_names).items())
        return f"<Detections in {self.width}x{self.height}: {counts or 'nothing'}>"

    def plot(self, *, bgr: bool = False) -> NDArray[np.uint8]:
        """Returns a copy of the oriented image with the boxes drawn: `(height, width, 3)` RGB, or BGR for OpenCV."""
        width, height, levels = self._draw(None, "rgb")
        pixels = np.frombuffer(levels, np.uint8).reshape(height, width, 3)
        return (pixels[..., ::-1] if bgr else pixels).copy()

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Writes the annotated image as PNG or JPEG. An existing file is overwritten only with `force`."""
        target = os.fsdecode(path)
        form = _FORMS.get(Path(target).suffix.lower())
        if form is None:
            raise InvalidError(f"{target!r} must end in one of {', '.join(_FORMS)}")
        check_unused(target, force)
        _native.write(target, self._draw(None, form)[2])

    def to_dict(self) -> dict[str, Any]:
        """Returns built-in types, in the format of `foveate detect --json`."""
        detections = [
            given(**{"class": one.class_name}, score=one.score, box=list(one.box), track=one.track_id) for one in self
        ]
        image = None if self.path is None else str(self.path)
        return {"image": image, "width": self.width, "height": self.height, "detections": detections}

    def to_supervision(self) -> "supervision.Detections":
        """Converts to `supervision.Detections`, with the class names under `data["class_name"]`."""
        import supervision

        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.class_ids.copy(),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data={"class_name": np.array(self.class_names, dtype=str)},
        )

    def _repr_jpeg_(self) -> bytes | None:
        return None if self._original is None else self._draw(_NOTEBOOK_SIDE, "jpeg")[2]

    def _draw(self, longest: int | None, form: str) -> tuple[int, int, bytes]:
        if self._original is None:
            raise InvalidError("a video's frames are not kept; pass out= to video() for a drawing")
        picture, bgr, band = self._original
        boxes = [(one.box, one.class_id, one.class_name, one.score) for one in self]
        drawing: tuple[int, int, bytes] = _native.draw(to_source(picture, bgr), band, boxes, longest, form).wait()
        return drawing


@dataclasses.dataclass(frozen=True)
class Frame:
    """The detections of one video frame."""

    index: int
    """The zero-based frame index. The dropped frames of a live source leave gaps."""
    time: float
    """Seconds from the start."""
    found: Detections


def _selection(index: Sequence[int] | NDArray[Any]) -> NDArray[Any]:
    array = np.asarray(index)
    # NumPy gives an empty list, such as a mask over zero boxes, a float dtype, which cannot index.
    return array if array.size else array.astype(np.intp)
