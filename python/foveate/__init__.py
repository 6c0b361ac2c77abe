"""An object detector to train on your own images, evaluate, explain and deploy.

>>> import foveate
>>> found = foveate.Detector().detect("photo.jpg")
>>> found.boxes, found.scores, found.class_names
"""

from . import errors
from .errors import FoveateError, FoveateWarning

# The CLI imports this module too and must not pay for importing NumPy, so the other names are imported lazily.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._commands import check, evaluate, export, quantize, train
    from ._detections import Detection, Detections, Frame
    from ._detector import Detector, list_pictures
    from ._native import __version__
    from ._outcomes import Checked, Counts, Epoch, Problem, Scores, Trained
else:
    _NAMES = {
        "_commands": ["check", "evaluate", "export", "quantize", "train"],
        "_detections": ["Detection", "Detections", "Frame"],
        "_detector": ["Detector", "list_pictures"],
        "_native": ["__version__"],
        "_outcomes": ["Checked", "Counts", "Epoch", "Problem", "Scores", "Trained"],
    }

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _NAMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f".{module}", __name__), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Checked",
    "Counts",
    "Detection",
    "Detections",
    "Detector",
    "Epoch",
    "FoveateError",
    "FoveateWarning",
    "Frame",
    "Problem",
    "Scores",
    "Trained",
    "__version__",
    "check",
    "errors",
    "evaluate",
    "export",
    "list_pictures",
    "quantize",
    "train",
]
