"""Data-parallel training that can be stopped at any moment, and goes on when it is run again.

    tarry launch -n 2 examples/data_parallel.py FOLDER

A small network learns to tell three spirals apart. Each process has one device and makes its own
rows of every batch. The batches are the same with any number of processes, and so are the losses,
up to rounding. It needs the `xla` extra.
"""

import argparse

import numpy as np

import tarry as ty
from tarry import nn, optim

BATCH, CLASSES, SAVE_EVERY = 240, 3, 20


def own_rows(number: int) -> tuple[np.ndarray, np.ndarray]:
    """This process's part of a batch."""
    random = np.random.default_rng(number)
    labels, radii = random.integers(CLASSES, size=BATCH), random.uniform(0.1, 1, BATCH)
    angles = 2 * np.pi * labels / CLASSES + 4 * radii + random.normal(0, 0.2, BATCH)
    points = np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1).astype(np.float32)
    rows = slice(ty.process_rank(), None, ty.process_count())
    return points[rows], labels[rows]


def main(folder: str, steps: int) -> None:
    ty.configure(device="xla")
    mesh = ty.Mesh({"data": ty.process_count()})
    # Every process must start from the same weights.
    ty.random.seed(0)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES)
    )
    for _, weight in model.named_parameters():
        weight[...] = ty.shard(weight, mesh, (None,) * weight.ndim)
    optimizer = optim.AdamW(model, lr=1e-2)

    def loss_of(model: nn.Module, points: ty.Tensor, labels: ty.Tensor) -> ty.Tensor:
        return nn.cross_entropy(model(points), labels)

    # This is the step for one device. XLA adds the all-reduce, because the batch is sharded.
    @ty.compile
    def step(points: ty.Tensor, labels: ty.Tensor) -> ty.Tensor:
        loss, gradients = ty.value_and_grad(loss_of)(model, points, labels)
        optimizer.step(gradients)
        return loss

    def state(done: int) -> dict[str, object]:
        return {"done": done, "model": model.state_dict(), "optimizer": optimizer.state_dict()}

    done = 0
    if saved := ty.load_checkpoint(folder, like=state(0), missing_ok=True):
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["done"]

    for number in range(done + 1, steps + 1):
        points, labels = own_rows(number)
        loss = step(
            ty.shard(points, mesh, ("data", None), minibatch=True),
            ty.shard(labels, mesh, ("data",), minibatch=True),
        ).item()
        if number % SAVE_EVERY == 0 or number == steps:
            ty.save_checkpoint(folder, state(number))
            if ty.process_rank() == 0:
                print(f"step {number}: loss {loss:.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where the checkpoint is kept")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    main(options.folder, options.steps)
