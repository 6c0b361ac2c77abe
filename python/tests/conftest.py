"""The tests run against the installed package, and compare it with the command."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import foveate

ROOT = Path(__file__).parents[2]
SAMPLES = sorted((ROOT / "samples").glob("*.jpg"))
CAT = ROOT / "samples" / "cat.jpg"
COMMAND = Path(sys.executable).with_name("foveate")
# Small and low enough to be quick, and to find something in any picture.
QUICK: dict[str, Any] = {"size": 128, "conf": 0.002, "device": "cpu", "threads": 2}
QUICK_FLAGS = ["--size", "128", "--conf", "0.002", "--device", "cpu", "--threads", "2"]
TINY: dict[str, Any] = {"size": 64, "device": "cpu", "threads": 1}
TINY_FLAGS = ["--size", "64", "--device", "cpu", "--threads", "1"]


def command(*arguments: object) -> str:
    """The output of the installed `foveate` command, which must succeed."""
    done = subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def command_json(*arguments: object) -> dict[str, Any]:
    return json.loads(command(*arguments, "--json"))


def as_f32(line: dict[str, Any]) -> dict[str, Any]:
    """A line of `detect --json`, whose short decimals stand for `f32`s, with those values in full."""
    for one in line["detections"]:
        one |= {"score": float(np.float32(one["score"])), "box": np.float32(one["box"]).tolist()}
    return line


def assert_same(found: foveate.Detections, expected: foveate.Detections) -> None:
    assert len(expected) > 0
    assert (found.width, found.height, found.class_names) == (expected.width, expected.height, expected.class_names)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FOVEATE_NO_BARS", raising=False)


@pytest.fixture(scope="session")
def detector() -> foveate.Detector:
    return foveate.Detector(**QUICK)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("data") / "shapes"
    command("shapes", folder, "--pictures", 24, "--size", 64)
    return folder


@pytest.fixture(scope="session")
def trained(shapes: Path, tmp_path_factory: pytest.TempPathFactory) -> foveate.Trained:
    return foveate.train(shapes, out=tmp_path_factory.mktemp("runs") / "run", epochs=40, progress=False, **TINY)
