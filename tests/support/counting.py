"""Running one array program in Tarry and NumPy, and counting what Tarry did."""

import numpy as np

import tarry as ty


def arrays(*shapes, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.uniform(0.05, 1.0, shape).astype(dtype) for shape in shapes]


def checked(program, *inputs, rtol=2e-5):
    """The metrics of `program(ty, *inputs)`, whose results must be NumPy's in float64."""
    tensors = [ty.asarray(array) for array in inputs]
    before = ty.metrics()
    results = program(ty, *tensors)
    ty.eval(results)
    used = ty.metrics() - before
    wide = [
        array.astype(np.float64) if array.dtype.kind == "f" else array.copy() for array in inputs
    ]
    expected = program(np, *wide)
    if not isinstance(results, tuple):
        results, expected = (results,), (expected,)
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape
        scale = np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(result.numpy(), wanted, rtol=rtol, atol=rtol * scale)
    return used
