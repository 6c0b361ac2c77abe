"""Times Foveate beside PyTorch on one NVIDIA GPU, on the same networks, in turns.

    python benchmarks/gpu.py
    python benchmarks/gpu.py ssd-train --eager-only

Foveate's times include the copies to and from the GPU. PyTorch's input and outputs stay there.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from cpu import Timer, timer
from twin import Twin, training_step

# Steps overlap, so this many are timed between waits, as in `foveate bench`.
STEPS = 10


@dataclass(frozen=True)
class Task:
    mode: str
    arch: str
    backbone: str
    size: int
    batch: int


TASKS = {
    "ssd-train": Task("train", "ssd", "mobilenetv2", 300, 32),
    "ssd-infer": Task("infer", "ssd", "mobilenetv2", 300, 1),
    "yolov3-train": Task("train", "yolov3", "darknet53", 416, 16),
    "yolov3-infer": Task("infer", "yolov3", "darknet53", 416, 1),
}


def foveate(binary: Path, task: Task, model: Path, seconds: float) -> Timer:
    command = [str(binary), "bench", str(model), "--mode", task.mode, "--batch", str(task.batch)]
    command += ["--device", "cuda", "--seconds", str(seconds), "--json"]
    return lambda: float(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["median_ms"])


def training(task: Task, model: Path, seconds: float, compile_mode: str | None = None) -> Timer:
    torch.backends.cudnn.benchmark = True
    twin = Twin(model)
    step = training_step(twin, twin.pixels(task.batch, "cuda"), task.arch, torch.bfloat16, compile_mode)

    def steps() -> None:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()

    measure = timer(steps, seconds)
    return lambda: measure() / STEPS


def inference(task: Task, model: Path, seconds: float) -> dict[str, Timer]:
    torch.backends.cudnn.benchmark = True
    twin = Twin(model).fold_batch_norms().requires_grad_(False)
    twin.to("cuda", torch.float16, memory_format=torch.channels_last)  # type: ignore[call-overload]
    pixels = twin.pixels(task.batch, "cuda").half()
    eager = timer(lambda: (twin(pixels), torch.cuda.synchronize()), seconds)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        twin(pixels)

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    # `eager` also keeps the weights and the input alive for the graph.
    return {"PyTorch eager": eager, "PyTorch, CUDA graph": timer(replay, seconds)}


compiled: list[Timer] = []


def compile_step(task: Task, model: Path, seconds: float) -> None:
    """Runs in a process of its own, since it takes minutes."""
    compiled.append(training(task, model, seconds, "reduce-overhead"))


def time_compiled() -> float:
    return compiled[0]()


def remote(worker: ProcessPoolExecutor) -> Timer:
    return lambda: worker.submit(time_compiled).result()


def report(name: str, timers: dict[str, Timer], rounds: int) -> None:
    turns = [[measure() for measure in timers.values()] for _ in range(rounds)]
    times = dict(zip(timers, zip(*turns, strict=True), strict=True))
    ours = statistics.median(times["Foveate"])
    for contender, values in times.items():
        median, spread = statistics.median(values), f"({min(values):.3f} to {max(values):.3f})"
        print(f"{name:13} {contender:28} {median:7.3f} ms {spread}  {median / ours:.2f}x Foveate", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender in each round")
    parser.add_argument("--eager-only", action="store_true", help="skip torch.compile, which takes minutes")
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/foveate")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"no such task: {', '.join(unknown)}")
    tasks = {name: TASKS[name] for name in options.tasks or TASKS}
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as workers:
        models = {name: Path(folder, f"{name}.safetensors") for name in tasks}
        timers, compiling = {}, {}
        for name, task in tasks.items():
            network = ["--arch", task.arch, "--backbone", task.backbone, "--size", str(task.size), "--classes", "20"]
            subprocess.run([options.binary, "export", "--out", models[name], *network], check=True)
            if task.mode == "train" and not options.eager_only:
                worker = workers.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                compiling[name] = worker, worker.submit(compile_step, task, models[name], options.seconds)
        for name, task in tasks.items():
            timers[name] = {"Foveate": foveate(options.binary, task, models[name], options.seconds)}
            if task.mode == "train":
                timers[name]["PyTorch eager"] = training(task, models[name], options.seconds)
            else:
                timers[name] |= inference(task, models[name], options.seconds)
        for name, (worker, done) in compiling.items():
            done.result()
            timers[name]["torch.compile, CUDA graphs"] = remote(worker)
        for name in tasks:
            report(name, timers[name], options.rounds)


if __name__ == "__main__":
    main()
