import itertools

import numpy as np
import pytest

import tarry as ty
from tarry.core import dtypes


def test_integers_promote_as_in_numpy():
    for left, right in itertools.product(dtypes.INTEGERS, repeat=2):
        expected = np.result_type(left.numpy, right.numpy)
        if expected.kind == "f":
            with pytest.raises(ty.DTypeError, match="no dtype holds both"):
                ty.result_type(left, right)
        else:
            assert ty.result_type(left, right).numpy == expected


def test_kinds_mix_as_in_pytorch_and_numbers_are_weak():
    whole, half = ty.asarray([1, 2]), ty.ones(2, dtype=ty.float16)
    assert (whole + half).dtype is ty.float16
    assert (half + half.astype(ty.bfloat16)).dtype is ty.float32
    assert (whole / whole).dtype is (whole * 0.5).dtype is ty.float32
    assert (half * np.float64(2)).dtype is (np.float64(2) * half).dtype is ty.float16
    assert (ty.asarray([True]) + 1).dtype is ty.int64
    assert (half + ty.asarray(1.0)).dtype is ty.float32


def test_strict_promotion_refuses_two_dtypes():
    with ty.options(promotion="strict"):
        assert (ty.ones(2) * 2).dtype is ty.float32
        with pytest.raises(ty.DTypeError, match="strict"):
            ty.ones(2) + ty.arange(2)


@pytest.mark.peers
def test_torch_promotion_equals_pytorch_in_every_tier():
    torch = pytest.importorskip("torch")
    shared = (ty.bool, ty.uint8, *dtypes.SIGNED, *dtypes.FLOATS)
    operands = [(number, number) for number in (True, 1, 1.0)] + [
        (ty.ones(shape, dtype=dtype), torch.ones(shape, dtype=getattr(torch, dtype.name)))
        for dtype in shared
        for shape in ((), (2,))
    ]
    with ty.options(promotion="torch"):
        for (a, their_a), (b, their_b) in itertools.product(operands, repeat=2):
            assert f"torch.{ty.result_type(a, b)}" == str(torch.result_type(their_a, their_b))
