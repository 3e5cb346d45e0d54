"""Generated from the operations' declarations: each allowed dtype runs, and no other does."""

import numpy as np
import pytest

import tarry as ty
from tarry.core.dtypes import ALL
from tarry.frontend.declaration import REGISTRY

ty.fft, ty.linalg  # noqa: B018 (their operations are declared when they load)

# Positive definite, with a 3-vector in each row, and exact in every dtype.
MATRIX = [[2, 0, 1], [0, 2, 0], [1, 0, 2]]
VECTORS = {"bincount", "linalg.outer", "searchsorted"}
IMAGES = {"avg_pool", "conv", "conv_transpose", "interpolate", "max_pool"}
# What an operation needs after its declared tensors, given the first of them.
FURTHER = {
    "astype": lambda x: [ty.complex64],
    "avg_pool": lambda x: [2],
    "broadcast_to": lambda x: [(2, 3, 3)],
    "cumulative_prod": lambda x: [0],
    "cumulative_sum": lambda x: [0],
    "dequantize": lambda x: [0.5, ty.float32],
    "full_like": lambda x: [1],
    "index_add": lambda x: [x],
    "interpolate": lambda x: [4],
    "linalg.matrix_power": lambda x: [2],
    "masked_fill": lambda x: [True],
    "max_pool": lambda x: [2],
    "moveaxis": lambda x: [0, 1],
    "pad": lambda x: [1],
    "permute_dims": lambda x: [(1, 0)],
    "quantize": lambda x: [0.5, ty.int8],
    "repeat": lambda x: [2],
    "reshape": lambda x: [-1],
    "roll": lambda x: [1],
    "sliding_window_view": lambda x: [2, 0],
    "split": lambda x: [3],
    "tile": lambda x: [2],
    "topk": lambda x: [2],
    "where": lambda x: [1, 2],
}
DECLARED = sorted(name for name, operation in REGISTRY.items() if operation.dtypes)


def run(name, parameter, dtype, device):
    """The results, with `dtype` for one parameter and for any other that can have it too."""
    operation, operands = REGISTRY[name], []
    for each, allowed in operation.dtypes.items():
        fits = each == parameter or operation.promotes or dtype in allowed
        is_vector = name in VECTORS or (name, each) == ("index_add", "indices")
        values = np.array(MATRIX[0] if is_vector else MATRIX)
        if name in IMAGES:
            values = values[None, None]
        if name == "searchsorted":
            values.sort()
        x = ty.asarray(values, device="reference").astype(dtype if fits else allowed[-1])
        operands.append(x.to_device(device))
    results = operation.function(*operands, *FURTHER.get(name, lambda x: [])(operands[0]))
    return [x.numpy() for x in (results if isinstance(results, tuple) else [results])]


def cases(name, *, allowed):
    declared = list(REGISTRY[name].dtypes.items())
    for parameter, dtypes in declared[: 1 if REGISTRY[name].promotes else None]:
        yield from ((parameter, dtype) for dtype in ALL if (dtype in dtypes) is allowed)


@pytest.mark.parametrize("name", DECLARED)
def test_allowed_dtypes_run_and_others_are_refused(name):
    for parameter, dtype in cases(name, allowed=True):
        assert all(x.size for x in run(name, parameter, dtype, "reference")), (parameter, dtype)
    for parameter, dtype in cases(name, allowed=False):
        with pytest.raises(ty.DTypeError, match=f"takes .*, not {dtype}: convert"):
            run(name, parameter, dtype, "reference")


@pytest.mark.slow
@pytest.mark.parametrize("name", DECLARED)
def test_the_cpu_agrees_with_the_reference_in_every_dtype(name):
    for case in cases(name, allowed=True):
        for found, wanted in zip(
            run(name, *case, "cpu"), run(name, *case, "reference"), strict=True
        ):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), case
            dtype = ty.asarray(wanted).dtype
            if not dtype.is_inexact:
                np.testing.assert_array_equal(found, wanted, err_msg=str(case))
                continue
            # A narrow float is rounded once from float32, so at worst it falls the other way.
            tolerance = ty.finfo(dtype).eps * (1 if dtype.is_narrow_float else 8)
            found, wanted = (x.astype(np.complex128) for x in (found, wanted))
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=str(case))
