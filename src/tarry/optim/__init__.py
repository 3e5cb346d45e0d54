"""Optimisers. They update parameters in place, from the gradients that `ty.grad` gives.

>>> from tarry import nn, optim
>>> layer = nn.Linear(2, 1)
>>> optimizer = optim.SGD(layer, lr=0.1)
>>> @ty.compile
... def step(x, y):
...     loss, gradients = ty.value_and_grad(lambda m: ty.mean((m(x) - y) ** 2))(layer)
...     optimizer.step(gradients)
...     return loss
>>> losses = [step(ty.eye(2), ty.asarray([[1.0], [2.0]])).item() for _ in range(100)]
>>> losses[-1] < 1e-6
True
"""

from tarry.optim.algorithms import SGD, AdamW
from tarry.optim.clipping import clip_grad_norm
from tarry.optim.optimizer import Optimizer

__all__ = ["SGD", "AdamW", "Optimizer", "clip_grad_norm"]
