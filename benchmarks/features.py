"""Times every feature as a whole process, on small and large inputs, with its peak memory and beside a peer.

    python benchmarks/features.py
    python benchmarks/features.py --only "folder|video" --pictures ~/Pictures

It prints Markdown tables. The peers are in peers.py, and run with this Python. Linux and macOS only.
"""

import argparse
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The commands that take --threads and --device. The others follow rayon's variable.
RUN_A_NETWORK = ("detect", "train", "eval")
# A quick call is repeated, until it has had this many turns or seconds.
MOST_TURNS, MOST_SECONDS = 7, 1.0
HEADING = """\
| | Foveate | MB | Peer | MB | Ratio | Without the peer's start |
| --- | --- | --- | --- | --- | --- | --- |"""


@dataclass(frozen=True)
class Row:
    name: str
    # Arguments, split at spaces. {name} is an input that feature_inputs.py makes, and {out} a new path.
    ours: str
    peer: str = ""
    threads: int | None = None
    environment: dict[str, str] = field(default_factory=dict)

    def with_variants(self) -> list["Row"]:
        one = replace(self, name=f"{self.name}, one thread", threads=1)
        # ONNX Runtime cannot be kept to AVX2.
        avx2 = replace(self, name=f"{self.name}, AVX2 only", peer="", environment={"FOVEATE_ISA": "avx2"})
        return [self, one, avx2] if platform.machine() == "x86_64" else [self, one]


@dataclass(frozen=True)
class Measure:
    seconds: float
    megabytes: float
    # A peer's time after its imports and its model are loaded.
    working_seconds: float = 0.0


def detect_rows(name: str, source: str, has_variants: bool = False) -> list[Row]:
    ours, peer = f"detect {source} --json", f"detect {{onnx}} {source}"
    listed = Row(name, ours, peer)
    drawn = Row(f"{name}, drawn", f"{ours} --out {{out}}", f"{peer} --out {{out}}")
    return [*(listed.with_variants() if has_variants else [listed]), drawn]


def tables(counts: dict[str, int]) -> Iterator[tuple[str, list[Row]]]:
    yield (
        "`detect` on one picture, beside OpenCV and ONNX Runtime",
        detect_rows("VGA", "{vga}") + detect_rows("12 MP", "{12mp}", True) + detect_rows("48 MP", "{48mp}"),
    )
    yield (
        "`detect` on a folder, beside OpenCV and ONNX Runtime",
        detect_rows(f"{counts['vga']} of VGA", "{vga-set}/images", True)
        + detect_rows(f"{counts['12mp']} of 12 MP", "{12mp-set}/images"),
    )
    video = []
    for size in ("720p", "2160p"):
        name, ours, peer = f"{counts[size]} frames of {size}", f"detect {{{size}}} --json", f"video {{onnx}} {{{size}}}"
        video += [Row(name, ours, peer), Row(f"{name}, drawn", f"{ours} --out {{out}}", f"{peer} --out {{out}}")]
    video.append(Row(f"{counts['720p']} frames of 720p, tracked", "detect {720p} --json --track"))
    yield "`detect` on a video, beside OpenCV and ONNX Runtime, which draws to the cheaper MPEG-4", video

    small, large = f"{counts['shapes']} small pictures", f"{counts['12mp']} pictures of 12 MP"
    yield (
        "`train` for one epoch, with its checks, validation and report",
        Row(small, "train {shapes} --epochs 1 --out {out}").with_variants()
        + [Row(large, "train {12mp-set} --epochs 1 --size 320 --out {out}")],
    )
    scoring = [
        Row(f"A model on {counts['vga']} pictures of VGA", "eval {vga-set} --json"),
        Row(f"A model on {large}", "eval {12mp-set} --json"),
    ]
    for size in ("few", "many"):
        files = f"{{{size}-results}}/instances_val.json", f"{{{size}-results}}/results.json"
        ours, peer = "eval {} --detections {} --json".format(*files), "eval {} {}".format(*files)
        scoring.append(Row(f"COCO results for {counts[size]} pictures, 100 each", ours, peer))
    yield "`eval`, beside pycocotools", scoring
    labelled = [(f"{counts['vga']} pictures of VGA", "{vga-set}"), (large, "{12mp-set}")]
    yield "`check`", [Row(name, f"check {data} --json") for name, data in labelled]
    yield "`convert` to COCO", [Row(name, f"convert {data} {{out}} --to coco") for name, data in labelled]
    yield (
        "`propose`, beside OpenCV's selective search",
        [
            Row("VGA, one thread", "propose {vga} --json", "propose {vga}", threads=1),
            Row("48 MP", "propose {48mp} --json"),
        ],
    )
    yield (
        "`export`, with its check",
        [
            Row("The embedded model", "export --out {out}.onnx"),
            Row("The embedded model, raw", "export --raw --out {out}.onnx"),
        ],
    )


class Bench:
    """Runs calls. It imports nothing large, as a child's peak memory starts at its parent's."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder

    def path(self, name: str) -> Path:
        path = self.folder / ("out/new" if name == "out" else name)
        made = next(self.folder.glob(f"{name}.*"), path)
        if name == "out" or made.exists():
            return made
        options = self.options
        arguments: list[str | Path] = [name, self.folder, options.binary, options.pictures, json.dumps(options.counts)]
        self.run([sys.executable, HERE / "feature_inputs.py", *arguments], {})
        return next(self.folder.glob(f"{name}.*"), path)

    def expand(self, call: str) -> list[str]:
        return [re.sub(r"\{(.+?)\}", lambda name: str(self.path(name[1])), word) for word in call.split()]

    def run(self, command: list[str | Path], environment: dict[str, str]) -> Measure:
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        (self.folder / "out").mkdir()
        with tempfile.TemporaryFile("w+") as messages:
            start = time.perf_counter()
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=messages, env=os.environ | environment)
            _, status, usage = os.wait4(child.pid, 0)
            seconds = usage.ru_utime + usage.ru_stime if self.options.cpu_time else time.perf_counter() - start
            child.returncode = os.waitstatus_to_exitcode(status)
            messages.seek(0)
            text = messages.read()
        if child.returncode:
            raise RuntimeError(f"{' '.join(map(str, command))}\n{text}")
        working = re.search(r"^worked for (\S+) s, (\S+) s of processor time$", text, re.MULTILINE)
        megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        return Measure(seconds, megabytes, float(working[2 if self.options.cpu_time else 1]) if working else 0.0)

    def median(self, command: list[str | Path], environment: dict[str, str]) -> Measure:
        turns: list[Measure] = []
        while len(turns) < MOST_TURNS and sum(turn.seconds for turn in turns) < MOST_SECONDS:
            turns.append(self.run(command, environment))
        return Measure(
            statistics.median_low(turn.seconds for turn in turns),
            max(turn.megabytes for turn in turns),
            statistics.median_low(turn.working_seconds for turn in turns),
        )

    def cells(self, row: Row) -> list[str]:
        threads = str(row.threads or self.options.threads)
        flags = ["--threads", threads, "--device", "cpu"] if row.ours.startswith(RUN_A_NETWORK) else []
        environment = row.environment | {"RAYON_NUM_THREADS": threads}
        ours = self.median([self.options.binary, *self.expand(row.ours), *flags], environment)
        cells = [duration(ours.seconds), f"{ours.megabytes:.0f}"]
        if not row.peer or self.options.no_peers:
            return cells
        try:
            peer = self.median([sys.executable, HERE / "peers.py", "--threads", threads, *self.expand(row.peer)], {})
        except RuntimeError as error:
            print(error, file=sys.stderr)
            return [*cells, "failed"]
        ratios = [f"{seconds / ours.seconds:.1f}x" for seconds in (peer.seconds, peer.working_seconds)]
        return [*cells, duration(peer.seconds), f"{peer.megabytes:.0f}", *ratios]


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"


def processor() -> str:
    facts = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", facts.read_text()) if facts.exists() else None
    return name[1] if name else platform.machine()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, default=HERE.parent / "target/release/foveate")
    parser.add_argument("--pictures", type=Path, default=HERE.parent / "samples", help="what inputs are made of")
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows whose 'table: row' matches")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of pictures and frames")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="processor time, which a busy machine disturbs less")
    options = parser.parse_args()
    usual = {"vga": 200, "12mp": 16, "720p": 90, "2160p": 24, "shapes": 160, "few": 100, "many": 1500}
    options.counts = {name: max(4, round(count * options.scale)) for name, count in usual.items()}

    start, has_failed = time.perf_counter(), False
    clock = "Processor time" if options.cpu_time else "Wall-clock time"
    print(f"{processor()}, {options.threads} threads. {clock} and peak memory of whole processes.")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        for title, all_rows in tables(options.counts):
            rows = [row for row in all_rows if re.search(options.only, f"{title}: {row.name}", re.IGNORECASE)]
            columns = 7 if any(row.peer for row in rows) and not options.no_peers else 3
            if rows:
                print(f"\n### {title}\n")
                print("\n".join("|".join(line.split("|")[: columns + 1]) + "|" for line in HEADING.splitlines()))
            for row in rows:
                try:
                    cells = [row.name, *bench.cells(row)]
                except RuntimeError as error:
                    print(error, file=sys.stderr)
                    cells = [row.name, "failed"]
                has_failed |= "failed" in cells
                print(f"| {' | '.join(cells + [''] * (columns - len(cells)))} |", flush=True)
    print(f"\nThe run took {time.perf_counter() - start:.0f} s.", file=sys.stderr)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
