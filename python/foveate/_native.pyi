from collections.abc import Sequence
from typing import Any, final

from ._arguments import PathLike
from ._pictures import Source
from ._progress import Listener

__all__ = [
    "Job",
    "Model",
    "Session",
    "__version__",
    "check",
    "detect_video",
    "draw",
    "evaluate",
    "export",
    "list_pictures",
    "load_model",
    "open_session",
    "parse_model",
    "quantize",
    "run_command",
    "save_labels",
    "train",
    "write",
]

__version__: str

@final
class Job:
    def wait(self, listener: Listener | None = None) -> Any: ...  # noqa: ANN401 (each kind of job has its own result)
    def stop(self) -> None: ...

@final
class Model:
    @property
    def classes(self) -> list[str]: ...
    @property
    def has_second_look(self) -> bool: ...
    @property
    def band(self) -> tuple[int, int]: ...
    def serialise(self) -> Job: ...

@final
class Session:
    @property
    def device(self) -> str: ...
    @property
    def is_inherited(self) -> bool: ...
    def detect(
        self, sources: Sequence[Source], confidence: float | None, overlap: float | None, stop_at_error: bool
    ) -> Job: ...

def load_model(path: str | None, settings: str) -> Job: ...
def parse_model(contents: bytes) -> Job: ...
def open_session(model: Model, options: str) -> Job: ...
def draw(
    source: Source,
    band: tuple[int, int],
    boxes: Sequence[tuple[Sequence[float], int, str, float]],
    longest: int | None,
    form: str,
) -> Job: ...
def write(path: str, contents: bytes) -> None: ...
def list_pictures(inputs: Sequence[str]) -> Job: ...
def train(configs: Sequence[str], settings: str, out: str | None, resume: str | None) -> Job: ...
def evaluate(data: str, scoring: str, model: Model, options: str) -> Job: ...
def check(data: str, classes: str, out: str | None, draw: int) -> Job: ...
def export(
    configs: Sequence[str], settings: str, classes: int | None, out: str, raw: bool, confidence: float | None
) -> Job: ...
def quantize(model: str, data: str, out: str, settings: str) -> Job: ...
def save_labels(
    pictures: Sequence[tuple[PathLike, tuple[int, int], Sequence[tuple[Sequence[float], int]]]],
    classes: Sequence[str],
    out: str,
    format: str,
) -> Job: ...
def detect_video(
    model: Model,
    options: str,
    input: str,
    confidence: float | None,
    overlap: float | None,
    track: bool,
    out: str | None,
) -> Job: ...
def run_command(launcher: Sequence[str], arguments: Sequence[str]) -> int: ...
