"""Running ordinary tensor code on the GPU, and seeing which steps were planned for it."""

import numpy as np
import pytest

import tarry as ty
from tarry.backends.cuda import backend
from tarry.backends.cuda.designs import DesignedStep
from tarry.runtime import evaluate


class Watcher:
    def __init__(self, gpu):
        self.gpu, self.plans, self.index_limit = gpu, [], None

    @property
    def steps(self):
        return [step for planned in self.plans for step in planned.steps]

    @property
    def kinds(self):
        """The class of each step, or that of its design."""
        found = (step.design if isinstance(step, DesignedStep) else step for step in self.steps)
        return [type(each).__name__ for each in found]

    def source_of(self, kind):
        return self.steps[self.kinds.index(kind)].plans[0].source()

    def run(self, function, *arrays):
        """The result of `function`, which must have the same bits in both orders of threads."""
        self.plans.clear()
        found = []
        for _ in self.gpu.orders():
            tensors = [ty.asarray(array, device="cuda").eval() for array in arrays]
            found.append(function(*tensors).numpy())
        assert found[0].tobytes() == found[1].tobytes(), "it depends on the order of threads"
        return found[0]

    def check(self, function, *arrays, tolerance=0):
        """Compare with the reference back end. `tolerance` is a share of the largest result."""
        found = self.run(function, *arrays)
        with ty.options(device="reference"):
            expected = function(*map(ty.asarray, arrays)).numpy()
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert_close(found, expected, tolerance)
        return found


def assert_close(found, expected, tolerance=0):
    if found.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected)
        return
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * largest)


def whole_numbers(*shapes, dtype=ty.float32):
    """So small that every order of adding up their products gives the same sum."""
    generator = np.random.default_rng(0)
    return [generator.integers(-3, 4, shape).astype(dtype.numpy) for shape in shapes]


@pytest.fixture
def watcher(on_gpu, monkeypatch):
    made, plan_program = Watcher(on_gpu), backend.plan_program

    def watched(graph, donated, fuse, target):
        target = target._replace(index_limit=made.index_limit or target.index_limit)
        made.plans.append(plan_program(graph, donated, fuse, target))
        return made.plans[-1]

    monkeypatch.setattr(backend, "plan_program", watched)
    monkeypatch.setattr(evaluate, "cache", evaluate.ProgramCache(evaluate.CACHE_NODES))
    return made
