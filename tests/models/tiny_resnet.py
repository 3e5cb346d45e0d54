"""A tiny random ResNet checkpoint, and the architecture written again in float64 NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support import windows

CONFIG = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [8, 12],
    "depths": [1, 2],
    "id2label": {"0": "cat", "1": "dog", "2": "émeu"},
}
PREPROCESSOR = {"size": 16, "crop_pct": 0.8, "image_mean": [0.5, 0.4, 0.3], "image_std": 0.25}
STEM = "resnet.embedder.embedder", 3, 8, 7, 2


def blocks(
    layer_type="bottleneck", downsample_in_first_stage=False, downsample_in_bottleneck=False, **_
):
    """Each block's shortcut and layers, as a name, inputs, outputs, a window and a stride."""
    first = 1 + downsample_in_first_stage
    for stage, block, inputs, outputs, stride in (
        (0, 0, 8, 8, first),
        (1, 0, 8, 12, 2),
        (1, 1, 12, 12, 1),
    ):
        name, narrow = f"resnet.encoder.stages.{stage}.layers.{block}", outputs // 4
        early, late = (stride, 1) if downsample_in_bottleneck else (1, stride)
        layers = [(inputs, narrow, 1, early), (narrow, narrow, 3, late), (narrow, outputs, 1, 1)]
        if layer_type == "basic":
            layers = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        shortcut = [(f"{name}.shortcut", inputs, outputs, 1, stride)] if stride > 1 else []
        yield shortcut, [(f"{name}.layer.{k}", *layer) for k, layer in enumerate(layers)]


def write(folder, **options):
    rng = np.random.default_rng(0)
    weights = {"classifier.1.weight": rng.normal(0, 0.2, (3, 12)), "classifier.1.bias": np.ones(3)}
    counts = {}
    layers = [STEM, *(layer for short, long in blocks(**options) for layer in short + long)]
    for name, inputs, outputs, window, _ in layers:
        shape = (outputs, inputs, window, window)
        weights[f"{name}.convolution.weight"] = rng.normal(0, inputs**-0.5 / window, shape)
        for key, low in (
            ("weight", 0.5),
            ("bias", -0.3),
            ("running_mean", -0.5),
            ("running_var", 0.5),
        ):
            weights[f"{name}.normalization.{key}"] = rng.uniform(low, low + 1, outputs)
        counts[f"{name}.normalization.num_batches_tracked"] = np.array(7)
    weights = {name: value.astype(np.float32) for name, value in weights.items()}
    save_file(weights | counts, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | options))
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return weights


def logits(weights, x, **options):
    def placed(window, stride):
        return {"stride": [stride] * 2, "padding": [(window // 2,) * 2] * 2, "dilation": [1, 1]}

    def apply(x, name, inputs, outputs, window, stride):
        weight = weights[f"{name}.convolution.weight"]
        scale, shift, mean, variance = (
            weights[f"{name}.normalization.{key}"][:, None, None]
            for key in ("weight", "bias", "running_mean", "running_var")
        )
        x = windows.conv(x, weight, groups=1, **placed(window, stride))
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + shift

    x = windows.pool("max", apply(x, *STEM).clip(0), (3, 3), ceil_mode=False, **placed(3, 2))
    for shortcut, (*inner, last) in blocks(**options):
        residual = apply(x, *shortcut[0]) if shortcut else x
        for layer in inner:
            x = apply(x, *layer).clip(0)
        x = (apply(x, *last) + residual).clip(0)
    return x.mean((2, 3)) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]
