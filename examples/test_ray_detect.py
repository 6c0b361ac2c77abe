"""Runs the example on a cluster of two nodes, both on this machine's loopback."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import foveate

HERE = Path(__file__).parent


@pytest.fixture
def address(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Despite its name, this keeps Ray to loopback on Linux too. Ray reads it as it is imported.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Without this file Ray asks the clouds' metadata services where it runs, even with its statistics off.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        # The head has a core for reading and writing. Only the other node has the two that a detector takes.
        cluster.add_node(num_cpus=1, include_dashboard=False)
        cluster.add_node(num_cpus=2)
        assert cluster.address.startswith("127.0.0.1:")
        yield cluster.address
    finally:
        cluster.shutdown()


def test_each_picture_gets_the_boxes_of_a_plain_detector(address: str, tmp_path: Path) -> None:
    pictures, out = shutil.copytree(HERE.parent / "samples", tmp_path / "pictures"), tmp_path / "out"
    (pictures / "empty.jpg").write_text("?")
    model = foveate.export(out=tmp_path / "model.safetensors", size=128)
    flags = ["--address", address, "--model", model, "--conf", "0.05", "--threads", "2", "--actors", "1"]
    subprocess.run([sys.executable, HERE / "ray_detect.py", pictures, out, *flags], check=True, timeout=600)

    rows = {Path(row["path"]): row for row in pyarrow.parquet.read_table(out).to_pylist()}
    assert sorted(rows) == foveate.list_pictures(pictures)
    assert "not a JPEG" in rows.pop(pictures / "empty.jpg")["error"]
    detector = foveate.Detector(model, conf=0.05)
    for path, row in rows.items():
        found = detector.detect(path)
        assert row["class_names"] == found.class_names != []
        np.testing.assert_allclose(row["boxes"], found.boxes, atol=0.01)
