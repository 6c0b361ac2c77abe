import dataclasses
import json
import math
import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import tomllib
from conftest import TINY, TINY_FLAGS, as_f32, command, command_json

import foveate
from foveate import Epoch, Trained


def test_training_gives_the_model_of_the_command(shapes: Path, capsys: pytest.CaptureFixture[str]) -> None:
    heard: list[Epoch] = []
    settings = {"optimiser.rate": 0.004, "epochs": 9}
    run = foveate.train(
        shapes, epochs=2, seed=np.int64(3), augment={"flip": 0}, settings=settings, on_epoch=heard.append, **TINY
    )
    flags = ["--epochs", 2, "--seed", 3, "--set", "augment.flip=0", "--set", "optimiser.rate=0.004", *TINY_FLAGS]
    printed = command_json("train", shapes, "--out", "other", *flags)
    assert run.run == Path.cwd() / "runs" / "shapes" and run.report.is_file()
    assert run.model.read_bytes() == Path(printed["model"]).read_bytes()
    assert (run.epochs, run.best_epoch, run.validation.map) == (2, printed["best_epoch"], printed["validation"]["map"])
    assert heard == run.history and [epoch.number for epoch in heard] == [1, 2]
    shown = capsys.readouterr()
    assert shown.out == "" and "epoch   2/2" in shown.err and "\r" not in shown.err


def test_a_stopped_run_is_saved_and_resumes_to_the_same_model(shapes: Path, trained: Trained) -> None:
    def stop(_: Epoch) -> None:
        raise InterruptedError

    with pytest.raises(InterruptedError):
        foveate.train(shapes, out="run", epochs=40, on_epoch=stop, **TINY)
    assert 1 < len(Path("run/metrics.csv").read_text().splitlines()) < 40
    assert foveate.train(resume="run").model.read_bytes() == trained.model.read_bytes()


def test_training_starts_from_a_run_with_files_of_settings_and_a_budget(shapes: Path, trained: Trained) -> None:
    Path("mine.toml").write_text("batch = 4\nseed = 1")
    run = foveate.train(
        [shapes], model=trained, config="mine.toml", seed=2, epochs=1, time=timedelta(minutes=5), **TINY
    )
    recorded = tomllib.loads((run.run / "config.toml").read_text())
    assert (recorded["batch"], recorded["seed"], recorded["time"]) == (4, 2, "5m")
    assert recorded["model"]["from"] == str(trained.model)


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"data": "absent"}, FileNotFoundError, "absent"),
        ({"data": None}, ValueError, "name the data"),
        ({"data": None, "resume": "absent"}, FileNotFoundError, "absent"),
        ({"epoch": 3}, ValueError, "unknown field `epoch`"),
        ({"epochs": 0}, ValueError, "epochs"),
        ({"epochs": "many"}, TypeError, "epochs"),
        ({"time": "soon"}, ValueError, "time"),
        ({"optimiser": {"rate": math.nan}}, ValueError, "not finite"),
        ({"freeze": object()}, TypeError, "cannot be a object"),
    ],
)
def test_bad_training_is_refused(shapes: Path, options: dict[str, object], kind: type[Exception], cause: str) -> None:
    with pytest.raises(kind, match=cause):
        foveate.train(**{"data": shapes, **options})
    assert not Path("runs").exists()


def test_scores_are_those_of_the_command(shapes: Path, trained: Trained) -> None:
    flags = [shapes, "--model", trained.run, "--split", "val", "--protocol", "coco", "--device", "cpu"]
    printed = command_json("eval", *flags)
    scores = foveate.evaluate(shapes, trained, split="val", protocol="coco", device="cpu")
    assert scores.map > 0
    assert {name: getattr(scores, name) for name in printed} == printed
    assert list(scores.metrics) == list(printed["metrics"])
    assert f"{scores}\n" == command("eval", *flags)
    strict = foveate.Detector(trained.run, conf=0.99, device="cpu")
    assert foveate.evaluate(shapes, strict, split="val", protocol="coco") == scores


def test_result_files_and_submissions_are_scored(shapes: Path, trained: Trained) -> None:
    scores = foveate.evaluate(shapes, trained, keep=["circle"], submission="sent")
    assert list(scores.classes) == ["circle"]
    assert foveate.evaluate(shapes, detections="sent", keep="circle").map == pytest.approx(scores.map)
    assert math.isnan(foveate.evaluate(shapes, trained, submission="all", unlabelled=shapes / "JPEGImages").map)
    with pytest.raises(ValueError, match="no class name in common"):
        foveate.evaluate(shapes)


def test_problems_are_listed_and_warned_of(shapes: Path, trained: Trained) -> None:
    shutil.copytree(shapes, "data")
    broken = max(Path("data/JPEGImages").iterdir())
    broken.unlink()
    checked, printed = foveate.check("data", out="page", draw=2), command_json("check", "data")
    fields = json.loads(json.dumps(dataclasses.asdict(checked), default=str))
    assert {name: fields[name] for name in printed} == printed
    assert "missing-picture" in [problem.kind for problem in checked.problems]
    assert checked.page == Path("page/index.html") and len(list(Path("page/pictures").iterdir())) == 2
    assert "1 missing-picture" in str(checked)
    assert foveate.check("data", rename={"circle": "square"}, keep=["square"]).classes == ["square"]
    with pytest.warns(foveate.FoveateWarning, match=broken.stem) as warned:
        foveate.evaluate("data", trained, progress=False)
    assert warned[0].filename == __file__


def test_export_writes_the_file_of_the_command(trained: Trained) -> None:
    command("export", trained.run, "--out", "theirs.onnx", "--conf", 0.4)
    assert foveate.export(trained, out="ours.onnx", conf=0.4).read_bytes() == Path("theirs.onnx").read_bytes()
    with pytest.raises(FileExistsError, match="force=True"):
        foveate.export(trained, out="ours.onnx")
    assert b"output0" in foveate.export(trained, out="ours.onnx", raw=True, force=True).read_bytes()
    half = foveate.export(trained, out="half.safetensors", storage="f16")
    assert half.stat().st_size < 0.6 * trained.model.stat().st_size


def test_a_quantised_model_is_that_of_the_command(shapes: Path, trained: Trained) -> None:
    printed = command_json("quantize", trained.run, shapes, "--out", "theirs.safetensors", "--pictures", 8)
    assert foveate.quantize(trained, shapes, out="ours.safetensors", pictures=8) == printed["map"]
    assert Path("ours.safetensors").read_bytes() == Path("theirs.safetensors").read_bytes()


def test_training_keeps_classes_and_tiles(shapes: Path) -> None:
    run = foveate.train(shapes, keep_classes=True, tile=True, epochs=1, **TINY)
    assert set(foveate.Detector(run).classes) == {*foveate.Detector().classes, *foveate.check(shapes).classes}
    assert tomllib.loads((run.run / "config.toml").read_text())["model"]["tile"] is True


def test_a_second_look_is_trained_and_can_be_left_out(shapes: Path, trained: Trained) -> None:
    with pytest.raises(ValueError, match="no second look"):
        foveate.Detector(trained, refine=True)
    run, picture = foveate.train(shapes, model=trained, refine=True, epochs=2, **TINY), foveate.list_pictures(shapes)[0]
    results = []
    for refine, flag in [(True, "--refine"), (False, "--no-refine")]:
        results.append(foveate.Detector(run, refine=refine, conf=0.02).detect(picture).to_dict())
        assert results[-1] == as_f32(command_json("detect", picture, "--model", run.run, "--conf", 0.02, flag))
    assert results[0] != results[1]


def test_a_run_is_evaluated_on_the_images_that_it_held_out(shapes: Path) -> None:
    shutil.copytree(shapes, "data", ignore=shutil.ignore_patterns("ImageSets"))
    run = foveate.train("data", epochs=2, **TINY)
    for model in [run, run.run, foveate.Detector(run, device="cpu")]:
        scores = foveate.evaluate("data", model)
        assert any("held out" in note for note in scores.notes)
        assert scores.classes == pytest.approx(run.validation.classes)


def test_early_stopping_and_the_optimiser_have_keywords_and_resume_gives_absolute_paths(shapes: Path) -> None:
    run = foveate.train(shapes, out="run", epochs=200, early_stop=1, lr=0, weight_decay=0.25, freeze="backbone", **TINY)
    recorded = tomllib.loads((run.run / "config.toml").read_text())
    assert (recorded["optimiser"]["rate"], recorded["optimiser"]["decay"], recorded["freeze"]) == (0, 0.25, "backbone")
    assert run.stopped_early and run.epochs < 200
    assert foveate.train(resume="run").run == Path.cwd() / "run"
