"""Running one program in Tarry and in NumPy, lazily and compiled, and comparing all it returns."""

import numpy as np

import tarry as ty


def sample(shape, dtype="float64", seed=0):
    """Values with repeats and both signs, small enough for any dtype's sums to be exact."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "c":
        return (sample(shape, seed=seed) + 1j * sample(shape, seed=seed + 99)).astype(dtype)
    low, high = {"b": (0, 2), "u": (0, 6)}.get(dtype.kind, (-4, 5))
    return np.asarray(rng.integers(low, high, shape)).astype(dtype)


def assert_same(results, expected, tolerance=0.0):
    if not isinstance(expected, (tuple, list)):
        results, expected = [results], [expected]
    for result, wanted in zip(results, map(np.asarray, expected), strict=True):
        found = result.numpy()
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        if tolerance:
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(found, wanted)


def agrees(program, *arrays, tolerance=0.0):
    """Check that `program(namespace, *arrays)` gives the same in both."""
    results = program(ty, *map(ty.asarray, arrays))
    assert_same(results, program(np, *arrays), tolerance)


def agrees_compiled(program, make, lengths=(5, 8, 11, 14, 17), tolerance=0.0, traces=2):
    """The same for one compiled function on `make(length)`, which must come to take any length."""
    fast, before = ty.compile(lambda *tensors: program(ty, *tensors)), ty.metrics()
    for length in lengths:
        arrays = make(length)
        assert_same(fast(*map(ty.asarray, arrays)), program(np, *arrays), tolerance)
    assert (ty.metrics() - before).traces <= traces
