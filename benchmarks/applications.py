"""Programs written like those of `workloads`, at other dtypes, sizes and layouts.

WORKLOADS has them all: CORE, which are those of `workloads`, and then APPLICATIONS.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from benchmarks import workloads


def rgb_to_grey(xp, images):
    rgb = xp.astype(images, xp.float32)
    grey = 0.299 * rgb[..., 0] + 0.587 * rgb[..., 1] + 0.114 * rgb[..., 2]
    return xp.astype(xp.round(grey), xp.uint8)


def normalise_images(xp, images, mean, deviation):
    x = (xp.astype(images, xp.float32) / 255.0 - mean) / deviation
    # Flattened, so that no library may hand back a channels-last array with permuted strides.
    return xp.reshape(xp.permute_dims(x, (0, 3, 1, 2)), (images.shape[0], -1))


def rms_norm(xp, x, w):
    h = xp.astype(x, xp.float32)
    h = h / xp.sqrt(xp.mean(h * h, axis=-1, keepdims=True) + 1e-6)
    return w * xp.astype(h, x.dtype)


def bucket_ids(xp, user, item):
    h = user * 31 + item
    return (h ^ (h >> 7)) % 1009


def lstm_cell(xp, gates, c):
    def sigmoid(x):
        return 1.0 / (1.0 + xp.exp(-x))

    n = c.shape[1]
    i, f, g, o = (gates[:, k * n : (k + 1) * n] for k in range(4))
    c = sigmoid(f) * c + sigmoid(i) * xp.tanh(g)
    return sigmoid(o) * xp.tanh(c), c


def squared_error(xp, predicted, actual):
    return xp.mean((predicted - actual) ** 2)


def channel_moments(xp, signal):
    return xp.mean(signal, axis=1), xp.std(signal, axis=1)


def embedding_bag(xp, table, ids):
    rows = xp.take(table, xp.reshape(ids, (-1,)), axis=0)
    return xp.mean(xp.reshape(rows, (*ids.shape, -1)), axis=1)


def row_cdf(xp, weights):
    totals = xp.cumulative_sum(weights, axis=-1)
    return totals / totals[:, -1:]


def top_scores(xp, scores):
    return xp.sort(scores, axis=-1)[:, -10:]


def periodic_heat(xp, u):
    around = xp.roll(u, 1, axis=0) + xp.roll(u, -1, axis=0)
    around = around + xp.roll(u, 1, axis=1) + xp.roll(u, -1, axis=1)
    return u + 0.1 * (around - 4.0 * u)


def covariance(xp, x):
    d = x - xp.mean(x, axis=0)
    return d.T @ d / (x.shape[0] - 1)


def linear(xp, x, w):
    return x @ w.T


def batched_scores(xp, q, k):
    return q @ xp.matrix_transpose(k)


class Input(NamedTuple):
    """Uniform values in [low, high)."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: float = 0.05
    high: float = 1.0

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        if self.dtype == "bfloat16":
            return rng.uniform(self.low, self.high, self.shape).astype(ml_dtypes.bfloat16)
        if np.dtype(self.dtype).kind == "f":
            return rng.uniform(self.low, self.high, self.shape).astype(self.dtype)
        return rng.integers(self.low, self.high, self.shape, self.dtype)


class Workload(NamedTuple):
    program: Callable[..., Any]
    arguments: list[Input]
    result_dtype: str = "float32"
    multiply_adds: int = 0
    """Those of its matrix products and pairwise sums. Other arithmetic is not counted."""
    rounding: int = 0
    """How far an integer result may be out, because it is rounded from floats."""

    def inputs(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [argument.draw(rng) for argument in self.arguments]


APPLICATIONS = {
    "rgb_to_grey": Workload(
        rgb_to_grey, [Input((4, 1080, 1920, 3), "uint8", 0, 256)], "uint8", rounding=1
    ),
    "normalise_images": Workload(
        normalise_images, [Input((32, 224, 224, 3), "uint8", 0, 256), Input((3,)), Input((3,))]
    ),
    "rms_norm_bf16": Workload(
        rms_norm, [Input((2048, 2048), "bfloat16", -2, 2), Input((2048,), "bfloat16")], "bfloat16"
    ),
    "bucket_ids_int32": Workload(bucket_ids, [Input((4_000_000,), "int32", 0, 10**7)] * 2, "int32"),
    "lstm_cell_small": Workload(
        lstm_cell, [Input((32, 1024), low=-3, high=3), Input((32, 256), low=-1)]
    ),
    "softmax_large": Workload(workloads.softmax, [Input((800, 50_257), low=-8, high=8)]),
    "squared_error_large": Workload(squared_error, [Input((40_000_000,))] * 2),
    "channel_moments": Workload(channel_moments, [Input((3, 2_000_000))]),
    "embedding_bag": Workload(
        embedding_bag, [Input((50_000, 128), low=-1), Input((4096, 32), "int64", 0, 50_000)]
    ),
    "row_cdf": Workload(row_cdf, [Input((1024, 4096))]),
    "top_scores": Workload(top_scores, [Input((256, 2000), low=-8, high=8)]),
    "periodic_heat": Workload(periodic_heat, [Input((1500, 1500), "float64")], "float64"),
    # The product is symmetric, so half of it is enough.
    "covariance_f64": Workload(
        covariance, [Input((10_000, 200), "float64")], "float64", 10_000 * 200 * 201 // 2
    ),
    "skinny_linear": Workload(
        linear, [Input((8, 2048)), Input((4096, 2048), low=-1)], multiply_adds=8 * 2048 * 4096
    ),
    "batched_scores": Workload(
        batched_scores, [Input((512, 49, 32), low=-1)] * 2, multiply_adds=512 * 49 * 49 * 32
    ),
}

_MULTIPLY_ADDS = {
    "nearest_centre": 20_000 * 64 * 16,
    "nbody": 2048 * 2048 * (3 + 3),
    "matmul": 1024**3,
    "mlp": 2 * 128 * 384 * 1536,
    "attention": 2 * 12 * 512 * 512 * 64,
}
CORE = {
    name: Workload(program, [Input(x, dtype) for x in shapes], dtype, _MULTIPLY_ADDS.get(name, 0))
    for name, (program, shapes, dtype) in workloads.WORKLOADS.items()
}
WORKLOADS = CORE | APPLICATIONS
