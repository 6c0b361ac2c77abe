"""The `foveate` command, and `python -m foveate`."""

import os
import signal
import sys

from foveate import _native


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit code."""
    # Python's SIGINT handler only sets a flag for the interpreter, which does not run until the command returns.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Launch this file by path, since `-m` would prefer a `foveate.py` in the working directory.
    launcher = [sys.executable, os.path.abspath(__file__)]
    return _native.run_command(launcher, ["foveate", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
