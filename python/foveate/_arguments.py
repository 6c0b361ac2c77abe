"""Validation of Python arguments, and their conversion to the Rust library's settings."""

import errno
import json
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from numbers import Real
from typing import TypeAlias

from .errors import ExistingFileError, InvalidError

PathLike: TypeAlias = str | os.PathLike[str]
Size: TypeAlias = int | tuple[int, int]


def optional_path(path: PathLike | None) -> str | None:
    return None if path is None else os.fsdecode(path)


def paths(given: PathLike | Iterable[PathLike] | None) -> list[str]:
    """Converts `None`, one path or several paths to a list."""
    if given is None:
        return []
    return [os.fsdecode(path) for path in ([given] if isinstance(given, str | bytes | os.PathLike) else given)]


def share(name: str, value: float | None) -> float | None:
    """Checks that the threshold `value` is `None` or from 0 to 1; `name` is the parameter to report."""
    if value is None:
        return None
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) <= 1:
        raise InvalidError(f"{name} must be from 0 to 1, not {value}")
    return float(value)


def duration(time: str | float | timedelta | None) -> str | None:
    """Converts seconds or a `timedelta` to a duration string. A string such as `15m` is returned unchanged."""
    if time is None or isinstance(time, str):
        return time
    return f"{1000 * (time.total_seconds() if isinstance(time, timedelta) else time):.0f}ms"


def class_rules(rename: Mapping[str, str] | None, keep: Iterable[str] | None) -> dict[str, object]:
    return {"rename": dict(rename or {}), "keep": [keep] if isinstance(keep, str) else list(keep or [])}


def given(**values: object) -> dict[str, object]:
    """Returns the keyword arguments that are not `None`."""
    return {key: value for key, value in values.items() if value is not None}


def to_json(settings: object) -> str:
    try:
        return json.dumps(settings, default=_plain, allow_nan=False)
    except ValueError as cause:
        raise InvalidError(f"a setting is not finite: {settings}") from cause


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy scalars and arrays
        return value.tolist()
    raise TypeError(f"a setting cannot be a {type(value).__name__}")


def check_unused(path: str, force: bool) -> None:
    if not force and os.path.lexists(path):
        raise ExistingFileError(errno.EEXIST, "The file exists; force=True replaces it", path)
