"""Times VGG16 Fast R-CNN's network beside PyTorch's: one 1000x600 picture and 2,000 regions, on the same threads.

python benchmarks/fast_rcnn.py --precision f32
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision

REGIONS = 2000
CLASSES = 20


def pytorch(dtype: torch.dtype) -> Callable[[], object]:
    """The same layers with random weights, on boxes drawn as `foveate bench` draws them."""
    with torch.device("meta"):
        vgg = torchvision.models.vgg16(num_classes=5 * CLASSES + 1)
    vgg = vgg.to_empty(device="cpu").eval().requires_grad_(False)
    for weights in vgg.parameters():
        weights.uniform_(-1, 1).mul_((6 / max(weights[0].numel(), 600)) ** 0.5)
    trunk = vgg.features[:-1].to(dtype=dtype, memory_format=torch.channels_last)
    head = vgg.classifier.to(dtype)
    pixels = torch.randn(1, 3, 600, 1000).to(dtype=dtype, memory_format=torch.channels_last)
    boxes = (torch.rand(REGIONS, 2, 2) * torch.tensor([1000, 600])).sort(1).values.flatten(1)

    @torch.inference_mode()
    def run() -> object:
        start = time.perf_counter()
        features = trunk(pixels).float().contiguous()
        middle = time.perf_counter()
        # torchvision pools only f32 on a CPU.
        pooled = torchvision.ops.roi_pool(features, [boxes], 7, 1 / 16)
        end = time.perf_counter()
        head(pooled.flatten(1).to(dtype))
        return f"trunk {middle - start:.2f} s, pooling {end - middle:.2f} s, layers {time.perf_counter() - end:.2f} s"

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=["foveate", "pytorch"])
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/foveate")
    options = parser.parse_args()
    if options.only != "pytorch":
        command = [options.binary, "bench", "--arch", "fast-rcnn", "--backbone", "vgg16", "--device", "cpu", "--json"]
        command += ["--threads", str(options.threads), "--precision", options.precision, "--runs", str(options.runs)]
        print(f"Foveate: {json.loads(subprocess.check_output(command))['median_ms'] / 1e3:.2f} s")
    if options.only != "foveate":
        torch.set_num_threads(options.threads)
        run, times = pytorch({"f32": torch.float32, "bf16": torch.bfloat16}[options.precision]), []
        for _ in range(options.runs + 1):
            start = time.perf_counter()
            parts = run()
            times.append(time.perf_counter() - start)
        print(f"PyTorch {torch.__version__}: {statistics.median(times[1:]):.2f} s (the last: {parts})")


if __name__ == "__main__":
    main()
