"""Checks training under mpirun: two ranks reach the accuracy of one, end with equal weights, and survive a loss.

python scripts/check_mpi.py target/debug/foveate    # built with --features mpi
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

BINARY = str(Path(sys.argv[1]).resolve())
# CI may run as root, and on fewer cores than ranks.
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
HARDWARE = ["--device", "cpu", "--threads", "1"]
START = ["train", "shapes", "--epochs", "8", "--set", "freeze=backbone", *HARDWARE]
# Far longer than any step takes. A job that reaches it has hung.
SECONDS = 300


def run(ranks: int, *arguments: str) -> dict[str, Any]:
    launcher = [*MPIRUN, "-n", str(ranks)] if ranks > 1 else []
    command = [*launcher, BINARY, *arguments, "--json"]
    done = subprocess.run(command, check=False, capture_output=True, text=True, timeout=SECONDS)
    assert done.returncode == 0, done.stderr
    # This fails if more than one rank prints.
    printed: dict[str, Any] = json.loads(done.stdout)
    return printed


@contextmanager
def broken_job(arguments: list[str], last_words: str = "") -> Iterator[int]:
    """Gives the process id of rank 1 after two epochs, and then checks that the job fails and says this."""
    note_id = ["sh", "-c", 'echo $$ > rank-$OMPI_COMM_WORLD_RANK; exec "$@"', "sh"]
    with subprocess.Popen([*MPIRUN, "-n", "2", *note_id, BINARY, *arguments], stderr=subprocess.PIPE, text=True) as job:
        try:
            assert job.stderr
            epochs = (line for line in job.stderr if line.startswith("epoch"))
            assert next(epochs, None) and next(epochs, None), "the job ended before its second epoch"
            yield int(Path("rank-1").read_text())
            log = job.communicate(timeout=SECONDS)[1]
        finally:
            job.terminate()
    assert job.returncode != 0 and last_words in log, log


def main() -> None:
    subprocess.run([BINARY, "shapes", "shapes", "--pictures", "96", "--size", "96"], check=True, capture_output=True)
    run(1, *START, "--out", "one")
    hashes = run(2, *START, "--out", "two")["rank_hashes"]
    one, two = (run(1, "eval", "shapes", "--model", model, *HARDWARE)["map"] for model in ["one", "two"])
    print(f"test mAP: {one:.4f} on one rank, {two:.4f} on two, whose weights hash to {hashes}")
    assert one > 0.9 and two > one - 0.03
    assert len(hashes) == 2 and hashes[0] == hashes[1]

    with broken_job([*START, "--out", "killed"]) as rank:
        os.kill(rank, signal.SIGKILL)
    with broken_job(["train", "--resume", "killed"], "stopped, and saved") as rank:
        os.kill(rank, signal.SIGINT)
    assert run(2, "train", "--resume", "killed")["rank_hashes"] == hashes
    assert Path("killed/model.safetensors").read_bytes() == Path("two/model.safetensors").read_bytes()
    print("a job that lost a rank, and was then interrupted, ends with the same bits")

    with broken_job([*START, "--out", "hung", "--rank-timeout", "8"], "has not answered") as rank:
        os.kill(rank, signal.SIGSTOP)
    assert run(1, "train", "--resume", "hung")["epochs"] == 8
    print("a job whose rank hung ends, and resumes in one process")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
