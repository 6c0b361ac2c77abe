"""Foveate's exceptions, each of which also subclasses the corresponding built-in exception.

An image, path or threshold of the wrong type raises a plain `TypeError`.
"""


class FoveateError(Exception):
    """The base class of Foveate's exceptions."""


class InvalidError(FoveateError, ValueError):
    """An image, label, model or setting is invalid."""


class WrongTypeError(InvalidError, TypeError):
    """A setting has a value of the wrong type."""


class FileError(FoveateError, OSError):
    """The operating system failed to read or write `filename`."""


class MissingFileError(FileError, FileNotFoundError):
    """`filename` does not exist."""


class ExistingFileError(FileError, FileExistsError):
    """Writing would overwrite `filename`."""


class DeviceError(FoveateError, RuntimeError):
    """The device is missing, is out of memory, or cannot run the network."""


class FoveateWarning(UserWarning):
    """Some input was corrected or skipped, and processing continued."""
