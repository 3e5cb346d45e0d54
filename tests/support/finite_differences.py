"""Gradients against central differences, in float64."""

import numpy as np

import tarry as ty
from tarry.core import tree
from tarry.frontend import record
from tarry.ir.graph import Capture, in_order
from tarry.ir.verify import verify

STEP = 1e-6


def drawn(rng, shape, is_complex=False):
    return rng.normal(size=shape) + (1j * rng.normal(size=shape) if is_complex else 0.0)


def projected(function):
    """A real number that every float among the function's results counts towards."""

    def loss(*xs):
        total = ty.zeros((), dtype=ty.float64)
        for number, y in enumerate(tree.leaves(function(*xs))):
            if isinstance(y, ty.Tensor) and y.dtype.is_inexact:
                # From the positions, since the size may not be known while tracing.
                flat = ty.reshape(y, (y.size,))
                angles = (ty.iota_like(flat, dtype=ty.float64) + 0.7 * number + 1) ** 2
                weights = ty.exp(angles * 1j) if y.dtype.is_complex else ty.cos(angles)
                total = total + ty.sum(ty.real(flat * weights))
        return total

    return loss


def check_gradient(function, *arrays, order=2, transform=lambda f: f):
    """Compare derivatives up to `order` along random directions. Gives whether any is not zero."""
    rng, loss = np.random.default_rng(1), projected(function)
    gradient = ty.grad(loss, tuple(range(len(arrays))))
    found = transform(gradient)(*map(ty.asarray, arrays))
    nodes = [record.read(x) for x in found]
    verify(Capture(in_order(nodes), nodes).graph())
    for k, (x, array) in enumerate(zip(found, arrays, strict=True)):
        assert (x.shape, x.numpy().dtype) == (array.shape, array.dtype)
        direction = drawn(rng, array.shape, np.iscomplexobj(array))
        ahead, behind = (
            loss(*map(ty.asarray, [*arrays[:k], array + sign * direction, *arrays[k + 1 :]])).item()
            for sign in (STEP, -STEP)
        )
        slope = np.sum(np.real(np.conj(x.numpy()) * direction))
        np.testing.assert_allclose(
            slope,
            (ahead - behind) / (2 * STEP),
            2e-6,
            2e-7,
            equal_nan=False,
            err_msg=f"operand {k}",
        )
    if order > 1:
        check_gradient(gradient, *arrays, order=order - 1, transform=transform)
    return any(x.numpy().any() for x in found)
