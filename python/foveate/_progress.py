"""Waiting for the Rust library's jobs, and displaying their progress in terminals and notebooks."""

import os
import sys
import time
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import Any

from . import _native
from .errors import FoveateWarning

_WIDTH = 30
# Short jobs show no progress bar, and redraws are rate-limited for notebooks.
_FIRST_SECONDS = 0.5
_REDRAW_SECONDS = 0.2


class Listener:
    """Displays a job's messages and progress bar if `is_shown` is true, and always issues its warnings."""

    def __init__(self, is_shown: bool, on_epoch: Callable[[str], object] | None = None) -> None:
        # Notebooks style standard error as an error, so they get standard output.
        is_notebook = type(sys.stdout).__module__.startswith("ipykernel")
        self._stream = (sys.stdout if is_notebook else sys.stderr) if is_shown else None
        self._has_bar = (
            self._stream is not None and (is_notebook or self._stream.isatty()) and "FOVEATE_NO_BARS" not in os.environ
        )
        self._on_epoch = on_epoch
        self._due = time.monotonic() + _FIRST_SECONDS
        self._first: tuple[float, float] | None = None
        self._drawn = 0
        self.part = (0.0, 1.0)
        """Where the current job starts and ends, as fractions of the total work."""

    def __enter__(self) -> "Listener":  # noqa: PYI034 (`Self` needs Python 3.11)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self._replace_bar("")

    def note(self, text: str) -> None:
        self._replace_bar(f"{text}\n")

    def warn(self, text: str) -> None:
        self._replace_bar("")
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__package__") == __package__:
            frame, level = frame.f_back, level + 1
        warnings.warn(text, FoveateWarning, stacklevel=level)

    def epoch(self, json: str) -> None:
        if self._on_epoch:
            self._replace_bar("")
            self._on_epoch(json)

    def progress(self, share: float, detail: str) -> None:
        now, share = time.monotonic(), self.part[0] + share * (self.part[1] - self.part[0])
        # Estimate the remaining time from the first report on, since a resumed run starts at nonzero progress.
        since, start = self._first = self._first or (now, share)
        if not self._has_bar or now < self._due or share <= start:
            return
        minutes, seconds = divmod(round((now - since) * (1 - share) / (share - start)), 60)
        bar = f"[{'#' * round(share * _WIDTH):-<{_WIDTH}}] {share:4.0%}  {minutes}:{seconds:02} left  {detail}"
        self._replace_bar(bar)
        self._due, self._drawn = now + _REDRAW_SECONDS, len(bar)

    def finish(self, job: _native.Job) -> Any:  # noqa: ANN401 (each kind of job has its own result)
        """Returns the job's result. On Ctrl-C or any other exception, cancels the job without waiting for it."""
        try:
            return job.wait(self)
        finally:
            job.stop()

    def finish_or_save(self, job: _native.Job) -> Any:  # noqa: ANN401
        """Like `finish`, but waits for a stopped job to write its files. A second Ctrl-C ends that wait."""
        try:
            return self.finish(job)
        except BaseException:
            self._on_epoch = None
            with warnings.catch_warnings():
                # If warnings are errors, a further warning must not abort the wait.
                warnings.simplefilter("default", FoveateWarning)
                job.wait(self)
            raise

    def _replace_bar(self, text: str) -> None:
        text, self._drawn = (f"\r{' ' * self._drawn}\r" if self._drawn else "") + text, 0
        if self._stream and text:
            self._stream.write(text)
            self._stream.flush()
