"""Conversion of image inputs to the three kinds that the Rust library accepts: a path, a file's bytes, or pixels."""

import io
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from ._arguments import PathLike
from .errors import InvalidError

if TYPE_CHECKING:
    from PIL.Image import Image


class PilImage(Protocol):
    """Stands for `PIL.Image.Image` in signatures, which must also be valid without Pillow."""

    def getbands(self) -> tuple[str, ...]: ...


Picture: TypeAlias = PathLike | bytes | bytearray | memoryview | NDArray[Any] | PilImage


class Pixels(NamedTuple):
    levels: bytes
    width: int
    height: int
    channels: int
    is_deep: bool
    is_bgr: bool
    exif: bytes


Source: TypeAlias = str | bytes | Pixels


def is_many(value: object) -> bool:
    """Whether `value` is a collection of images, and not an image, an open file or a tensor, which are iterable too."""
    is_one = isinstance(value, str | bytes | bytearray | memoryview | np.ndarray | io.IOBase) or _is_pil(value)
    return isinstance(value, Iterable) and not is_one and getattr(value, "ndim", 1) == 1


def _is_pil(value: object) -> TypeGuard["Image"]:
    # A PIL image can exist only if Pillow is already imported.
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def to_source(picture: object, bgr: bool) -> Source:
    """Returns an immutable source, which the Rust library can read concurrently. `bgr` applies only to arrays."""
    if isinstance(picture, str | os.PathLike):
        return os.fsdecode(picture)
    if isinstance(picture, bytes | bytearray | memoryview):
        return bytes(picture)
    if isinstance(picture, np.ndarray):
        return _pixels(picture, bgr, b"")
    if _is_pil(picture):
        return _from_pil(picture)
    raise TypeError(f"an image is a path, bytes, a NumPy array or a PIL image, not {type(picture).__name__}")


def held_bytes(source: Source) -> int:
    return len(source.levels if isinstance(source, Pixels) else source)


def _pixels(array: NDArray[Any], bgr: bool, exif: bytes) -> Pixels:
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise TypeError(
            f"an array of pixels must be uint8 or uint16, not {array.dtype}, whose range is unknown; for levels from "
            "0 to 255 pass array.astype('uint8'), and for 0 to 1 (array * 255).round().astype('uint8')"
        )
    shape = (*array.shape, 1) if array.ndim == 2 else array.shape
    if len(shape) != 3 or not 1 <= shape[2] <= 4 or 0 in shape:
        advice = ""
        if len(shape) == 4:
            advice = "; for a batch pass list(array)"
        elif len(shape) == 3 and shape[0] in (1, 3, 4):
            advice = "; for channels first pass array.transpose(1, 2, 0)"
        raise InvalidError(
            f"an array of pixels is (height, width) or (height, width, 1 to 4), not {array.shape}{advice}"
        )
    levels = array.astype(array.dtype.newbyteorder("="), copy=False).tobytes()
    return Pixels(levels, shape[1], shape[0], shape[2], array.itemsize == 2, bgr, exif)


def _from_pil(image: "Image") -> Pixels:
    try:
        # A PNG's EXIF data may follow its pixels, and a TIFF's orientation is applied as it loads.
        image.load()
    except OSError as cause:
        raise InvalidError(f"cannot decode the image: {cause}") from cause
    exif = bytes(image.info.get("exif") or b"").removeprefix(b"Exif\0\0")
    if image.mode in ("I", "F"):
        return _pixels(_narrowed(np.asarray(image), image.mode), False, exif)
    if image.mode.startswith("I;16"):
        return _pixels(np.asarray(image), False, exif)
    if image.mode == "La":
        image = image.convert("LA")
    elif image.mode in ("P", "PA", "RGBa") or "transparency" in image.info:
        image = image.convert("RGBA")
    elif image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("RGB")
    return _pixels(np.asarray(image), False, exif)


def _narrowed(levels: NDArray[Any], mode: str) -> NDArray[Any]:
    """Converts Pillow's 32-bit modes, which have no defined range, using the smallest standard range that fits."""
    low, high = levels.min(initial=0), levels.max(initial=0)
    if not 0 <= low <= high <= 65535:
        raise InvalidError(f"the levels of this mode {mode} image run from {low} to {high}; scale them to 0 to 255")
    scale = 255 if mode == "F" and high <= 1 else 1
    narrowed: NDArray[Any] = np.rint(levels * scale).astype(np.uint8 if high <= 255 else np.uint16)
    return narrowed
