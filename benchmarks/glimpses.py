"""Hara et al.'s comparisons in the light form, on VOC07. Run it again to take it up where it stopped.

    python benchmarks/glimpses.py VOC2007 --out runs/hara

Each seed trains a Fast R-CNN on trainval, from which every variant, Fast R-CNN too, trains on for the same steps.
"""

import argparse
import json
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
SEEDS = range(3)
# Student's t for a 95% interval from three seeds.
T_95 = 4.303
SUBSET = 1000

# Each variant's glimpse settings. The first has no glimpses.
MAIN = {
    "Fast R-CNN": "",
    "AOD, T = 3": "steps=3",
    "AOD, T = 2": "steps=2",
    "Random glimpses": "policy=random",
    "Fixed context boxes": "policy=fixed",
}
TABLES = [
    "",
    "steps=3",
    "episodes=2",
    "episodes=4",
    "episodes=16",
    "stacked=false",
    "maximum=false",
    "stacked=false maximum=false",
    "baseline=moving-average",
    "reward=discrete",
    "background=true",
    "scales=false",
]


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.out = options, options.out
        self.subset = self.out / "subset/VOC2007"
        (self.subset / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
        names = (options.data / "ImageSets/Main/test.txt").read_text().split()[:SUBSET]
        (self.subset / "ImageSets/Main/test.txt").write_text("\n".join(names))
        for folder in ("Annotations", "JPEGImages"):
            if not (self.subset / folder).exists():
                (self.subset / folder).symlink_to((options.data / folder).resolve())

    def foveate(self, *arguments: object) -> str:
        hardware = ["--device", "cpu", "--threads", "1", "--precision", self.options.precision, "--json"]
        return subprocess.check_output([self.options.binary, *map(str, arguments), *hardware], text=True)

    def train(self, name: str, seed: int, *flags: object) -> Path:
        run = self.out / f"seed-{seed}" / name
        if not (run / "done").exists():
            settings = ["--config", ROOT / "recipes/hara-light.toml", "--set", f"feature_cache={self.out / 'features'}"]
            start = [self.options.data, "--out", run, "--seed", seed, *settings, *flags]
            self.foveate("train", *(["--resume", run] if (run / "checkpoint.safetensors").exists() else start))
            (run / "done").touch()
        return run

    def first(self, seed: int) -> Path:
        return self.train("first", seed, "--arch", "fast-rcnn", "--epochs", 3)

    def score(self, glimpses: str, seed: int, data: Path) -> dict[str, float]:
        """Each class's AP in percent, and their mean, after whatever training is left to do."""
        flags = [flag for setting in glimpses.split() for flag in ("--set", f"glimpses.{setting}")]
        flags += ["--arch", "aod" if glimpses else "fast-rcnn", "--set", "optimiser.rate=0.0003"]
        flags += ["--set", f"split.train={self.options.split}", "--epochs", self.options.epochs]
        run = self.train(glimpses.replace(" ", ",") or "fast-rcnn", seed, "--from", self.first(seed), *flags)
        file = run / ("subset.json" if data == self.subset else "test.json")
        if not file.exists():
            file.write_text(self.foveate("eval", data, "--model", run, "--feature-cache", self.out / "features"))
        scores = json.loads(file.read_text())
        return {name: 100 * ap for name, ap in {**scores["classes"], "mAP": scores["map"]}.items()}


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def heading(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the VOC2007 folder")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", default="train", help="what the variants train on")
    parser.add_argument("--epochs", default="1", help="and for how long")
    parser.add_argument("--jobs", type=int, default=3)
    parser.add_argument("--precision", default="bf16", help="f32 on a processor without bf16")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/foveate")
    options = parser.parse_args()
    study = Study(options)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(study.first, SEEDS))
        jobs = {
            (name, seed): pool.submit(study.score, MAIN[name], seed, options.data) for name in MAIN for seed in SEEDS
        }
        seeds = [{name: jobs[name, seed].result() for name in MAIN} for seed in SEEDS]
        heading("Model", *[f"Seed {seed}" for seed in SEEDS], "Mean", "Over Fast R-CNN, 95% interval")
        for name, glimpses in MAIN.items():
            maps = [own[name]["mAP"] for own in seeds]
            gains = [own[name]["mAP"] - own["Fast R-CNN"]["mAP"] for own in seeds]
            reach = T_95 * statistics.stdev(gains) / len(gains) ** 0.5
            row(name, *maps, statistics.mean(maps), f"{statistics.mean(gains):+.1f} ± {reach:.1f}" if glimpses else "")
        heading("Class", *MAIN)
        for kind in seeds[0]["Fast R-CNN"]:
            row(kind, *[statistics.mean(own[name][kind] for own in seeds) for name in MAIN])
        heading("Glimpse settings", f"mAP on {SUBSET} pictures")
        for glimpses, scores in zip(
            TABLES, pool.map(lambda own: study.score(own, 0, study.subset), TABLES), strict=True
        ):
            row(glimpses or "Fast R-CNN", scores["mAP"])


if __name__ == "__main__":
    main()
