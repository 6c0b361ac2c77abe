import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import CAT, QUICK_FLAGS, as_f32, command

from foveate import Detector

pytestmark = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="video needs ffmpeg")


@pytest.fixture(scope="module")
def film(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("video") / "film.mp4"
    pan = ["-vf", "crop=320:240:2*n:20", "-frames:v", "60", "-c:v", "mpeg4", "-q:v", "2"]
    subprocess.run(["ffmpeg", "-v", "error", "-loop", "1", "-i", CAT, *pan, path], check=True)
    return path


@pytest.mark.parametrize("track", [False, True])
def test_frames_are_those_of_the_command(detector: Detector, film: Path, track: bool) -> None:
    lines = command("detect", film, "--json", *QUICK_FLAGS, *["--track"] * track).splitlines()
    frames = list(detector.video(film, track=track))
    assert len(frames) == 60 and len(frames[-1].found) > 0
    for frame, line in zip(frames, map(json.loads, lines), strict=True):
        assert (frame.index, frame.time) == (line["frame"], pytest.approx(line["time"]))
        assert frame.found.to_dict()["detections"] == as_f32(line)["detections"]
    last = frames[-1].found
    assert np.array_equal(last[:1].to_supervision().tracker_id, last.track_ids[:1] if track else None)


def test_leaving_the_loop_completes_the_drawing(detector: Detector, film: Path) -> None:
    for frame in detector.video(film, out="drawn.mp4"):
        assert len(detector.detect(CAT)) > 0
        if frame.index == 2:
            break
    assert 3 <= len(list(detector.video("drawn.mp4"))) < 60
    with pytest.raises(FileExistsError):
        next(detector.video(film, out="drawn.mp4"))


@pytest.mark.parametrize(("source", "kind"), [("absent.mp4", FileNotFoundError), (CAT, ValueError)])
def test_what_is_no_video_is_refused(detector: Detector, source: Path, kind: type[Exception]) -> None:
    with pytest.raises(kind):
        next(detector.video(source))
