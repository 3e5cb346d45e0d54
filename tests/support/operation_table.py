"""Runs rows of the table of operations on the default device, against the reference."""

import numpy as np

import tarry as ty
from tarry.frontend.declaration import REGISTRY
from tests import test_declarations as table


def recorded(name, parameter, dtype):
    """As `table.run`, but left pending, so that many cases compile at once."""
    operation, operands = REGISTRY[name], []
    for each, allowed in operation.dtypes.items():
        fits = each == parameter or operation.promotes or dtype in allowed
        is_vector = name in table.VECTORS or (name, each) == ("index_add", "indices")
        values = np.array(table.MATRIX[0] if is_vector else table.MATRIX)
        values = values[None, None] if name in table.IMAGES else values
        values = np.sort(values) if name == "searchsorted" else values
        operands.append(ty.asarray(values.astype((dtype if fits else allowed[-1]).numpy)))
    further = table.FURTHER.get(name, lambda x: [])(operands[0])
    results = operation.function(*operands, *further)
    return results if isinstance(results, tuple) else [results]


def check_operations(cases):
    """Each case is an operation's name, one of its parameters, and a dtype for that."""
    results = [recorded(*case) for case in cases]
    ty.eval(results)
    for case, tensors in zip(cases, results):
        for x, wanted in zip(tensors, table.run(*case, "reference"), strict=True):
            found = x.numpy()
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), case
            if not x.dtype.is_inexact:
                np.testing.assert_array_equal(found, wanted, err_msg=str(case))
                continue
            tolerance = ty.finfo(x.dtype).eps * (1 if x.dtype.is_narrow_float else 8)
            found, wanted = (each.astype(np.complex128) for each in (found, wanted))
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=str(case))
