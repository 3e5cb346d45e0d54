"""Time a sharded training step beside the same step written directly in JAX.

The model is a stack of residual MLP blocks on a 2 x 2 mesh: the batch is split along "data", and
each block's hidden units along "model". A step takes a batch that is already on the devices, runs
AdamW in donated memory, and returns the loss as a Python float. Both libraries run in this process,
on the same devices, and take turns. A time is the median over the rounds of each round's median
step, and the ratio is the median of the rounds' ratios.

Both start from the same weights. If their first losses differ, the exit status is 1. Without
accelerators, run it as `JAX_PLATFORMS=cpu TARRY_XLA_CPU_DEVICES=4 python -m benchmarks.sharding`.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tarry as ty
from tarry import optim

AXES = {"data": 2, "model": 2}
BATCH = ("data", None)
SPECS = {"up": (None, "model"), "bias": ("model",), "down": ("model", None)}
LR, BETAS, EPS, DECAY = 1e-3, (0.9, 0.999), 1e-8, 0.01
ROUND_SECONDS = 0.15
CHECKED_STEPS, TOLERANCE = 5, 1e-4

Step = Callable[[], float]


class Case(NamedTuple):
    batch: int
    width: int
    blocks: int

    def arrays(self) -> tuple[list[dict[str, np.ndarray]], np.ndarray, np.ndarray]:
        rng, width = np.random.default_rng(0), self.width

        def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
            return rng.standard_normal(shape, np.float32) * np.float32(scale)

        blocks = [
            {
                "up": normal(width, 4 * width, scale=width**-0.5),
                "bias": normal(4 * width, scale=0.1),
                "down": normal(4 * width, width, scale=0.25 * width**-0.5),
            }
            for _ in range(self.blocks)
        ]
        return blocks, normal(self.batch, width), normal(self.batch, width)


CASES = {
    "tiny": Case(32, 64, 2),
    "small": Case(64, 128, 2),
    "medium": Case(128, 256, 2),
    "large": Case(256, 512, 2),
}


def loss_of(xp, blocks, x, target):
    for block in blocks:
        x = x + xp.tanh(x @ block["up"] + block["bias"]) @ block["down"]
    return xp.mean(xp.square(x - target))


def in_tarry(case: Case) -> Step:
    mesh, (arrays, *batch) = ty.Mesh(AXES), case.arrays()
    blocks = [{k: ty.shard(w, mesh, SPECS[k]) for k, w in block.items()} for block in arrays]
    x, target = (ty.shard(each, mesh, BATCH) for each in batch)
    optimizer = optim.AdamW(blocks, lr=LR, betas=BETAS, eps=EPS, weight_decay=DECAY)

    @ty.compile
    def step(x, target):
        loss, gradients = ty.value_and_grad(lambda each: loss_of(ty, each, x, target))(blocks)
        optimizer.step(gradients)
        return loss

    return lambda: step(x, target).item()


def in_jax(case: Case) -> Step:
    import jax
    import jax.numpy as jnp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(np.array(jax.devices()[:4]).reshape(*AXES.values()), tuple(AXES))

    def place(array, spec):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))

    def placed(fill):
        return [{k: place(fill(w), SPECS[k]) for k, w in block.items()} for block in arrays]

    arrays, *batch = case.arrays()
    x, target = (place(each, BATCH) for each in batch)
    state = placed(np.array), placed(np.zeros_like), placed(np.zeros_like), place(np.int32(0), ())

    def step(state, x, target):
        blocks, first, second, count = state
        loss, gradients = jax.value_and_grad(lambda each: loss_of(jnp, each, x, target))(blocks)
        count += 1
        first = jax.tree.map(lambda m, g: BETAS[0] * m + (1 - BETAS[0]) * g, first, gradients)
        second = jax.tree.map(lambda v, g: BETAS[1] * v + (1 - BETAS[1]) * g * g, second, gradients)

        def update(w, m, v):
            direction = m / (1 - BETAS[0] ** count) / (jnp.sqrt(v / (1 - BETAS[1] ** count)) + EPS)
            return w - LR * (direction + DECAY * w)

        return (jax.tree.map(update, blocks, first, second), first, second, count), loss

    shardings = jax.tree.map(lambda each: each.sharding, state)
    compiled = jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))

    def run() -> float:
        nonlocal state
        state, loss = compiled(state, x, target)
        return loss.item()

    return run


def median_step(step: Step) -> float:
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="by default, all")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(
        "| case | batch, width, blocks | Tarry, ms | JAX, ms | Tarry / JAX |\n|---|---|---|---|---|"
    )
    for name in arguments.case or CASES:
        steps = in_tarry(CASES[name]), in_jax(CASES[name])
        ours, theirs = ([step() for _ in range(CHECKED_STEPS)] for step in steps)
        if not np.allclose(ours, theirs, rtol=TOLERANCE):
            print(f"{name}: the losses differ: {ours} and {theirs}", file=sys.stderr)
            return 1
        rounds = [[median_step(step) for step in steps] for _ in range(arguments.rounds)]
        tarry, jax = (1e3 * statistics.median(each) for each in zip(*rounds))
        ratio = statistics.median(a / b for a, b in rounds)
        print(
            f"| {name} | {tuple(CASES[name])} | {tarry:.2f} | {jax:.2f} | {ratio:.2f} |", flush=True
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
