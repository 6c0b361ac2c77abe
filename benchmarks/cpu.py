"""Times Foveate beside its peers, on the same network and threads, in turns.

    python benchmarks/cpu.py train --arch ssd --batch 8     # beside PyTorch
    python benchmarks/cpu.py infer --arch ssd               # beside ONNX Runtime and OpenVINO
    python benchmarks/cpu.py infer --yolo yolo11n.pt        # also beside YOLO11n at 640x480 in OpenVINO

Arguments that it does not know go to `foveate export`, which makes the network.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import yolo

Timer = Callable[[], float]

# The peers read these when they are imported. ONNX Runtime has no such setting.
AVX2_ONLY = {
    "FOVEATE_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    # Code that was compiled for AVX-512 must not be found in the cache.
    "TORCHINDUCTOR_CACHE_DIR": str(Path(tempfile.gettempdir(), "torchinductor-avx2")),
}


def timer(call: Callable[[], object], seconds: float = 1.5) -> Timer:
    """Warms `call` up. The timer then gives its median milliseconds over at least `seconds`."""
    for _ in range(3):
        call()

    def measure() -> float:
        times: list[float] = []
        while len(times) < 3 or sum(times) < seconds:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)

    return measure


def foveate(options: argparse.Namespace, model: Path, precision: str) -> Timer:
    command = [options.binary, "bench", model, "--mode", options.mode, "--device", "cpu", "--json"]
    command += ["--batch", str(options.batch), "--threads", str(options.threads), "--precision", precision]
    return lambda: float(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["median_ms"])


def pytorch(options: argparse.Namespace, model: Path, precisions: list[str]) -> dict[str, Timer]:
    import torch
    from twin import Twin, training_step

    torch.set_num_threads(options.threads)
    pixels = Twin(model).pixels(options.batch)
    timers = {}
    for precision in precisions:
        dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[precision]
        for mode in [None] if options.eager_only else [None, "default"]:
            name = f"PyTorch {torch.__version__} {'compiled' if mode else 'eager'} {precision}"
            timers[name] = timer(training_step(Twin(model), pixels, options.arch, dtype, mode))
    return timers


def time_openvino(file: Path, feed: object, precision: str, thread_count: int, prefix: str = "") -> dict[str, Timer]:
    import openvino

    config = {"INFERENCE_NUM_THREADS": thread_count, "PERFORMANCE_HINT": "LATENCY"}
    config |= {} if precision == "int8" else {"INFERENCE_PRECISION_HINT": precision}
    request = openvino.Core().compile_model(file, "CPU", config).create_infer_request()
    run = partial(request.infer, feed, share_inputs=True, share_outputs=True)
    return {f"{prefix}OpenVINO {openvino.__version__.split('-')[0]} {precision}": timer(run)}


def runtimes(options: argparse.Namespace, model: Path, precisions: list[str]) -> dict[str, Timer]:
    import numpy as np
    import onnx
    import onnxruntime
    from onnxruntime import quantization

    # Fixed shapes let both plan ahead. ONNX Runtime's quantiser makes the int8 network for both.
    file, quantised = model.with_suffix(".onnx"), model.with_suffix(".int8.onnx")
    subprocess.run([options.binary, "export", model, "--raw", "--out", file], check=True)
    network = onnx.load(file)
    for value in [*network.graph.input, *network.graph.output]:
        value.type.tensor_type.shape.dim[0].dim_value = options.batch
    onnx.save(network, file)
    shape = [dim.dim_value for dim in network.graph.input[0].type.tensor_type.shape.dim]
    feed = {"images": np.random.default_rng(0).uniform(0, 255, shape).astype(np.float32)}
    if "int8" in precisions:
        feeds = iter([feed])
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        quantization.quant_pre_process(file, quantised, skip_symbolic_shape=True)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(quantised, quantised, reader, per_channel=True, activation_type=unsigned)

    timers = {}
    for precision in precisions:
        source = quantised if precision == "int8" else file
        if precision != "bf16" and not options.avx2:
            settings = onnxruntime.SessionOptions()
            settings.intra_op_num_threads = options.threads
            session = onnxruntime.InferenceSession(source, settings)
            timers[f"ONNX Runtime {onnxruntime.__version__} {precision}"] = timer(partial(session.run, None, feed))
        timers |= time_openvino(source, feed, precision, options.threads)
    if options.yolo:
        peer = yolo.export_onnx(options.yolo, 640, 480, model.parent)
        pixels = np.random.default_rng(0).random((1, 3, 480, 640), np.float32)
        timers |= time_openvino(peer, [pixels], "f32", options.threads, f"{options.yolo.stem} in ")
    return timers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["train", "infer"])
    parser.add_argument("--arch", help="without it, the embedded model")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precisions", default="f32,bf16", help="of f32, bf16 and, to infer, int8")
    parser.add_argument("--avx2", action="store_true", help="keep everyone to AVX2 and f32")
    parser.add_argument("--eager-only", action="store_true", help="skip torch.compile, which takes minutes")
    parser.add_argument("--yolo", type=Path, help="Ultralytics weights, to time at batch 1 as well")
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/foveate")
    options, network = parser.parse_known_args()
    if options.avx2:
        os.environ.update(AVX2_ONLY)
    precisions = ["f32"] if options.avx2 else options.precisions.split(",")

    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.safetensors")
        network += ["--arch", options.arch] if options.arch else []
        subprocess.run([options.binary, "export", "--out", model, *network], check=True)
        timers = {f"Foveate {precision}": foveate(options, model, precision) for precision in precisions}
        timers |= (pytorch if options.mode == "train" else runtimes)(options, model, precisions)
        times: dict[str, list[float]] = {name: [] for name in timers}
        for _ in range(options.rounds):
            for name, measure in timers.items():
                # Lets the threads of the contender before stop spinning.
                time.sleep(0.3)
                times[name].append(measure())

    medians = {name: statistics.median(rounds) for name, rounds in times.items()}
    for name, rounds in times.items():
        ratios = ", ".join(f"{medians[name] / medians[f'Foveate {ours}']:.2f}x Foveate {ours}" for ours in precisions)
        print(f"{name:42} {medians[name]:8.2f} ms ({min(rounds):.2f} to {max(rounds):.2f})  {ratios}")


if __name__ == "__main__":
    main()
