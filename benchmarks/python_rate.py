"""Compares the Python package's pictures per second with the command's, on one folder, in turns.

    python benchmarks/python_rate.py FOLDER --binary target/release/foveate

Each figure is for a whole process, with its start. The Python that runs this must have the package installed.
"""

import argparse
import statistics
import subprocess
import sys
import time

import foveate

START = "import sys, foveate; detector = foveate.Detector(); files = foveate.list_pictures(sys.argv[1]); "
PROGRAMS = {
    "Python, a list of paths": "detector.detect(files)",
    "Python, a list of bytes": "detector.detect([file.read_bytes() for file in files])",
    "Python, one path at a time": "[detector.detect(file) for file in files]",
}


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="a thousand pictures or more, so that the start counts for little")
    parser.add_argument("--binary", default="target/release/foveate")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    commands = {
        "foveate detect --json": [options.binary, "detect", options.folder, "--json"],
        "python -m foveate detect --json": [sys.executable, "-m", "foveate", "detect", options.folder, "--json"],
        **{name: [sys.executable, "-c", START + code, options.folder] for name, code in PROGRAMS.items()},
    }
    count = len(foveate.list_pictures(options.folder))
    rounds = [[count / seconds(command) for command in commands.values()] for _ in range(options.rounds)]
    baseline = statistics.median(rates[0] for rates in rounds)
    print(f"{count} pictures")
    for name, rates in zip(commands, zip(*rounds, strict=True), strict=True):
        rate = statistics.median(rates)
        print(f"{name:32} {rate:7.1f} a second ({min(rates):.1f} to {max(rates):.1f})  {rate / baseline:.2f}x")


if __name__ == "__main__":
    main()
