"""Threads, forks, signals, progress and the command."""

import json
import multiprocessing
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import CAT, COMMAND, QUICK, ROOT, SAMPLES, TINY, TINY_FLAGS, assert_same, command, command_json
from jupyter_client.manager import start_new_kernel

import foveate
from foveate import Detector

PATIENCE = 120
# More pictures than any machine does within that patience.
ENDLESS = f"foveate.Detector(threads=1).detect([{str(CAT)!r}] * 1_000_000)"


def interrupt_after(text: str, arguments: list[object]) -> tuple[int, str]:
    """Runs a program on a terminal, presses Ctrl-C once it has shown `text`, and gives its exit code and output."""
    ours, theirs = pty.openpty()
    # A shell's background jobs ignore Ctrl-C, and pass that on.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([*map(str, arguments)], stdout=theirs, stderr=theirs, start_new_session=True)
    signal.signal(signal.SIGINT, before)
    os.close(theirs)
    watchdog = threading.Timer(PATIENCE, process.kill)
    watchdog.start()
    shown, is_sent = "", False
    try:
        while True:
            shown += os.read(ours, 4096).decode(errors="replace") or pytest.fail(shown)
            if text in shown and not is_sent:
                os.killpg(process.pid, signal.SIGINT)
                is_sent = True
    except OSError:  # The terminal has closed.
        return process.wait(), shown
    finally:
        watchdog.cancel()
        os.close(ours)


def python(code: str) -> list[object]:
    return [sys.executable, "-c", f"import foveate; {code}"]


def test_threads_share_a_detector_with_thresholds_of_their_own(detector: Detector) -> None:
    calls = [(picture, conf) for picture in SAMPLES for conf in [0.005, 0.02]]
    expected = [detector.detect(picture, conf=conf) for picture, conf in calls]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda call: detector.detect(call[0], conf=call[1]), calls * 4))
    for found, alone in zip(results, expected * 4, strict=True):
        assert_same(found, alone)


def test_other_threads_run_while_the_library_waits(detector: Detector) -> None:
    # With so long an interval, threads take turns only where one gives up the GIL.
    ticks, is_done = [], threading.Event()
    thread = threading.Thread(target=lambda: (detector.detect([CAT] * 50), is_done.set()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        thread.start()
        while not is_done.wait(0.001):
            ticks.append(None)
    finally:
        sys.setswitchinterval(interval)
    assert len(ticks) > 3


INHERITED: list[Detector] = []


def work_in_child(shapes: Path) -> tuple[foveate.Detections, foveate.Detections, int]:
    inherited = INHERITED.pop().detect([CAT, CAT])[1]
    inherited.plot()
    return inherited, Detector(**QUICK).detect(CAT), foveate.check(shapes).splits["train"].images


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_works_though_it_was_forked_in_mid_detection(shapes: Path) -> None:
    INHERITED[:] = [Detector(**QUICK)]
    expected = work_in_child(shapes)
    INHERITED[:] = [busy := Detector(**QUICK)]
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(busy.detect, [CAT] * 100)
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            results = pool.map_async(work_in_child, [shapes] * 3, chunksize=1).get(PATIENCE)
        assert_same(running.result()[-1], expected[0])
    for inherited, fresh, count in results:
        assert_same(inherited, expected[0])
        assert_same(fresh, expected[0])
        assert count == 24


def test_a_spawned_process_takes_a_detector(detector: Detector) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same(pool.apply_async(detector.detect, [CAT]).get(PATIENCE), detector.detect(CAT))


def test_ctrl_c_stops_a_long_list_which_shows_a_bar() -> None:
    code, shown = interrupt_after(" left", python(ENDLESS))
    assert code == -signal.SIGINT and "KeyboardInterrupt" in shown


def test_ctrl_c_saves_a_run(shapes: Path) -> None:
    code, shown = interrupt_after("epoch   1", python(f"foveate.train({str(shapes)!r}, epochs=9999, **{TINY})"))
    assert code == -signal.SIGINT and re.search(
        r"saved; go on with: foveate.train\(resume=.*KeyboardInt", shown, re.DOTALL
    )
    assert Detector("runs/shapes").classes == foveate.check(shapes).classes


def test_ctrl_c_reaches_the_command(shapes: Path) -> None:
    code, shown = interrupt_after("epoch   1", [COMMAND, "train", shapes, "--epochs", 9999, *TINY_FLAGS])
    assert code == 1 and "stopped, and saved" in shown and "Traceback" not in shown
    code, shown = interrupt_after("detections", [COMMAND, "detect", "--json", "--threads", 1, *[CAT.parent] * 5000])
    assert code in (1, -signal.SIGINT) and "Traceback" not in shown and shown.count("detections") < 15000


def test_a_notebook_shows_drawings_and_bars_and_is_interrupted() -> None:
    manager, client = start_new_kernel(startup_timeout=PATIENCE)
    heard = []

    def hear(message: dict) -> None:
        heard.append(message["content"])
        if " left" in heard[-1].get("text", "") and sum(" left" in one.get("text", "") for one in heard) == 1:
            assert heard[-1]["name"] == "stdout"
            manager.interrupt_kernel()

    try:
        show = f"import foveate; foveate.Detector().detect({str(CAT)!r})"
        client.execute_interactive(show, output_hook=hear, timeout=PATIENCE)
        assert any("image/jpeg" in content.get("data", {}) for content in heard)
        reply = client.execute_interactive(ENDLESS, output_hook=hear, timeout=PATIENCE)
        assert reply["content"]["ename"] == "KeyboardInterrupt"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_command_starts_without_numpy() -> None:
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "foveate", "--version"], capture_output=True, check=False
    )
    assert done.stdout.decode().split() == ["foveate", foveate.__version__]
    assert b"foveate._native" in done.stderr and b"numpy" not in done.stderr
    assert subprocess.run([COMMAND, "--wrong"], capture_output=True, check=False).returncode == 2
    assert subprocess.run([COMMAND, "detect", "absent.jpg"], capture_output=True, check=False).returncode == 1


def test_the_command_starts_copies_of_itself(shapes: Path) -> None:
    Path("foveate.py").write_text("raise SystemExit(9)")
    flags = ["--vary", "augment.flip=0,0.5", "--seeds", 1, "--epochs", 1, "--jobs", 2, *TINY_FLAGS]
    assert len(command_json("ablate", shapes, *flags)["variants"]) == 2


def test_the_manuals_examples_run(shapes: Path) -> None:
    Path("photo.jpg").symlink_to(CAT)
    Path("holiday").symlink_to(CAT.parent)
    Path("my-data").symlink_to(shapes)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)
    if shutil.which("ffmpeg"):
        subprocess.run(["ffmpeg", "-v", "error", "-i", CAT, "-s", "64x64", "film.mp4"], check=True)
    else:
        blocks = [block for block in blocks if "film.mp4" not in block]
    names: dict[str, object] = {}
    exec("\n".join(blocks), names)  # noqa: S102
    assert json.loads(command("info", names["trained"].model, "--json"))["classes"] == foveate.check(shapes).classes
