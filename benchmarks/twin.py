"""The PyTorch twin of a Foveate model file: the same graph and weights, as ordinary modules."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

Json = Any
Outputs = Sequence[Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
}


def variant(value: Json) -> tuple[str, Json]:
    """The name and fields of a serialised Rust enum."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


class Normalise(nn.Module):
    """`x * scale + shift`, per channel."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale = nn.Buffer(scale.view(1, -1, 1, 1))
        self.shift = nn.Buffer(shift.view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


def convolution(fields: Json, weights: list[Tensor]) -> nn.Module:
    window, kernel = fields["window"], weights[fields["weight"]]
    kernel = kernel.permute(2, 0, 1).unsqueeze(1) if fields["depthwise"] else kernel.permute(0, 3, 1, 2)
    groups = kernel.shape[0] if fields["depthwise"] else 1
    biased = fields["bias"] is not None
    layer = nn.Conv2d(
        kernel.shape[1] * groups,
        kernel.shape[0],
        window["size"],
        window["stride"],
        window["pad"][0],
        groups=groups,
        bias=biased,
    )
    layer.load_state_dict({"weight": kernel} | ({"bias": weights[fields["bias"]]} if biased else {}))
    return layer


def batch_norm(fields: Json, weights: list[Tensor]) -> nn.Module:
    layer = nn.BatchNorm2d(len(weights[fields["gamma"]]), fields["epsilon"])
    names = {"weight": "gamma", "bias": "beta", "running_mean": "mean", "running_var": "variance"}
    layer.load_state_dict({ours: weights[fields[theirs]] for ours, theirs in names.items()}, strict=False)
    return layer


def activate(act: Json, x: Tensor) -> Tensor:
    name, slope = variant(act)
    return functional.leaky_relu(x, slope) if name == "leaky" else ACTIVATIONS[name](x)


def compute(op: str, fields: Json, channels: int, given: list[Tensor]) -> Tensor:
    """An operation that has no weights."""
    x = given[0]
    match op:
        case "act":
            return activate(fields, x)
        case "scale":
            return x * float(fields)
        case "add":
            return x + given[1]
        case "mul":
            return x * given[1]
        case "max_pool":
            padded = functional.pad(x, fields["pad"] * 2, value=float("-inf"))
            return functional.max_pool2d(padded, fields["size"], fields["stride"])
        case "reduce":
            axes = (2, 3) if fields["axes"] == "space" else (1,)
            return x.mean(axes, keepdim=True) if fields["reduction"] == "mean" else x.amax(axes, keepdim=True)
        case "resize_like":
            return functional.interpolate(x, size=given[1].shape[2:])
        case "upsample":
            return functional.interpolate(x, scale_factor=float(fields))
        case "concat":
            return torch.cat(given, 1)
        case "slice":
            return x[:, fields["start"] : fields["start"] + channels]
    raise ValueError(f"no twin for the operation {op}")


class Twin(nn.Module):
    """Takes NCHW pixels from 0 to 255, and gives the head's raw outputs."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        with safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["foveate"])
            graph = description["networks"]["detector"]
            weights = [file.get_tensor(f"detector/{param['name']}").float() for param in graph["params"]]
        self.classes: int = len(description["classes"])
        self.size: list[int] = description["preprocess"]["size"]
        self.outputs: list[int] = graph["outputs"]
        self.nodes = [(*variant(node["op"]), node["channels"], node.get("inputs", [])) for node in graph["nodes"]]
        self.layers = nn.ModuleDict()
        for index, (op, fields, _, _) in enumerate(self.nodes):
            if op == "normalise":
                self.layers[str(index)] = Normalise(weights[fields["scale"]], weights[fields["shift"]])
            elif op in ("conv", "batch_norm"):
                self.layers[str(index)] = (convolution if op == "conv" else batch_norm)(fields, weights)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        values: list[Tensor] = []
        for index, (op, fields, channels, inputs) in enumerate(self.nodes):
            given = [values[number] for number in inputs]
            if op == "input":
                values.append(pixels)
            elif str(index) in self.layers:
                values.append(self.layers[str(index)](given[0]))
            else:
                values.append(compute(op, fields, channels, given))
        return [values[number] for number in self.outputs]

    def fold_batch_norms(self) -> "Twin":
        """Folds each batch norm into its convolution, for inference."""
        self.eval()
        for index, (op, _, _, inputs) in enumerate(self.nodes):
            if op == "batch_norm" and self.nodes[inputs[0]][0] == "conv":
                conv, norm = self.layers[str(inputs[0])], self.layers[str(index)]
                assert isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
                self.layers[str(inputs[0])] = nn.utils.fuse_conv_bn_eval(conv, norm)
                self.layers[str(index)] = nn.Identity()
        return self

    def pixels(self, batch: int, device: str = "cpu") -> Tensor:
        """A seeded batch of noise, channels last."""
        noise = torch.rand(batch, 3, self.size[1], self.size[0], generator=torch.Generator().manual_seed(0))
        return (noise * 255).to(device).contiguous(memory_format=torch.channels_last)


def by_prior(maps: Outputs, width: int) -> Tensor:
    return torch.cat([level.permute(0, 2, 3, 1).reshape(len(level), -1, width) for level in maps], 1).float()


def ssd_loss(example: Outputs, classes: int) -> Callable[[Outputs], Tensor]:
    """SSD's loss for outputs like `example`. Matching is done beforehand, which Foveate's step is not spared."""
    offsets = torch.randn_like(by_prior(example[1::2], 4))
    positive = torch.rand_like(offsets[..., 0]) < 0.01
    labels = torch.randint_like(offsets[..., 0], 1, classes + 1).long() * positive
    wanted = 3 * positive.sum(1, keepdim=True)
    ranks = torch.arange(labels.shape[1], device=labels.device)

    def loss(outputs: Outputs) -> Tensor:
        scores = by_prior(outputs[::2], classes + 1)
        errors = functional.cross_entropy(scores.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        hardest = (errors * ~positive).sort(1, descending=True).values
        boxes = functional.smooth_l1_loss(by_prior(outputs[1::2], 4), offsets, reduction="none").sum(2)
        return (((errors + boxes) * positive).sum() + (hardest * (ranks < wanted)).sum()) / positive.sum()

    return loss


def stand_in_loss(outputs: Outputs) -> Tensor:
    """For other heads: cheaper than any real loss, so it can only flatter PyTorch."""
    return torch.stack([output.float().square().mean() for output in outputs]).sum()


def training_step(
    twin: Twin, pixels: Tensor, arch: str, dtype: torch.dtype, compile_mode: str | None = None
) -> Callable[[], None]:
    """A whole step as Foveate takes it: forward, loss, backward, clipping, AdamW and the weight average."""
    device = pixels.device.type
    twin.to(pixels.device, memory_format=torch.channels_last).train()
    with torch.no_grad():
        loss = ssd_loss(twin(pixels), twin.classes) if arch == "ssd" else stand_in_loss
    parameters: list[Tensor] = list(twin.parameters())
    averages = [parameter.detach().clone() for parameter in parameters]
    optimiser = torch.optim.AdamW(parameters, 1e-4, fused=True)

    def objective(x: Tensor) -> Tensor:
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            outputs = twin(x)
        return loss(outputs)

    run = torch.compile(objective, mode=compile_mode, dynamic=False) if compile_mode else objective

    def step() -> None:
        optimiser.zero_grad()
        run(pixels).backward()
        nn.utils.clip_grad_norm_(parameters, 10.0, foreach=True)
        optimiser.step()
        with torch.no_grad():
            torch._foreach_lerp_(averages, parameters, 0.01)

    return step
