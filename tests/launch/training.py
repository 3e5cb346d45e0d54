"""A job for the tests: `training.py FOLDER [RANK STEP]` has that rank killed in that step's save.

With no launcher it runs on the `cpu` device, unsharded, and is the oracle.
"""

import os
import signal
import sys
import zlib

import numpy as np

import tarry as ty
from tarry import nn, optim
from tarry.transforms import archive

folder, *fault = sys.argv[1:]
rank, count = ty.process_rank(), ty.process_count()
mesh = ty.Mesh({"data": count}) if count > 1 else None
ty.configure(device="xla" if mesh else "cpu")


def placed(x, spec, **settings):
    return ty.shard(x, mesh, spec, **settings) if mesh else ty.asarray(x)


ty.random.seed(0)
model = nn.Sequential(nn.Linear(4, 15), nn.ReLU(), nn.Dropout(0.25), nn.Linear(15, 3))
# One weight is split, and unevenly, so that no process has the whole state.
model[0].weight = placed(model[0].weight, ("data", None))
optimizer = optim.AdamW(model, lr=0.02)


@ty.compile
def step(x, labels):
    loss, gradients = ty.value_and_grad(lambda model: nn.cross_entropy(model(x), labels))(model)
    optimizer.step(gradients)
    return loss


def state(done):
    return {"done": done, "model": model.state_dict(), "optimizer": optimizer.state_dict()}


def write_half_and_die(path, *rest, write=archive.write):
    write(path, *rest)
    os.truncate(path, os.path.getsize(path) // 2)
    print("dying")
    os.kill(os.getpid(), signal.SIGKILL)


done = 0
if saved := ty.load_checkpoint(folder, like=state(0), missing_ok=True):
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["done"]
for number in range(done + 1, 13):
    x = np.random.default_rng(number).normal(size=(24, 4)).astype(np.float32)
    x = np.split(x, count)[rank]
    labels = x[:, :3].argmax(axis=1)
    batch = placed(x, ("data", None), minibatch=True), placed(labels, ("data",), minibatch=True)
    print("loss", number, step(*batch).item())
    if fault == [str(rank), str(number)]:
        archive.write = write_half_and_die
    if number % 4 == 0:
        ty.save_checkpoint(folder, state(number))
print("weights", [zlib.crc32(x.numpy().tobytes()) for x in model.state_dict().values()])
