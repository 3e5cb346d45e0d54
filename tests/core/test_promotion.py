import itertools

import numpy as np
import pytest

import tarry as ty
from tarry.core import dtypes


def test_integers_promote_as_in_numpy():
    for left, right in itertools.product(set(dtypes.INTEGERS) - {ty.int4}, repeat=2):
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


TABLE = """
      b    u8   i8   i64  f16  bf16 f32  f64  c64  c128
b     b    u8   i8   i64  f16  bf16 f32  f64  c64  c128
u8    u8   u8   i16  i64  f16  bf16 f32  f64  c64  c128
i8    i8   i16  i8   i64  f16  bf16 f32  f64  c64  c128
i64   i64  i64  i64  i64  f16  bf16 f32  f64  c64  c128
f16   f16  f16  f16  f16  f16  f32  f32  f64  c64  c128
bf16  bf16 bf16 bf16 bf16 f32  bf16 f32  f64  c64  c128
f32   f32  f32  f32  f32  f32  f32  f32  f64  c64  c128
f64   f64  f64  f64  f64  f64  f64  f64  f64  c128 c128
c64   c64  c64  c64  c64  c64  c64  c64  c128 c64  c128
c128  c128 c128 c128 c128 c128 c128 c128 c128 c128 c128
"""
KINDS = {"b": "bool", "u": "uint", "i": "int", "f": "float", "bf": "bfloat", "c": "complex"}


def spelled(short):
    kind = short.rstrip("0123456789")
    return dtypes.named(KINDS[kind] + short.removeprefix(kind))


@pytest.mark.parametrize("shape", [(), (2,)])
def test_standard_and_strict_tables(shape):
    columns, *rows = ([*map(spelled, line.split())] for line in TABLE.strip().splitlines())
    for left, *results in rows:
        for right, result in zip(columns, results, strict=True):
            x, y = ty.ones(2, dtype=left), ty.ones(shape, dtype=right)
            assert (x * y).dtype is result
            with ty.options(promotion="strict"):
                if left is right:
                    assert (x * y).dtype is left
                else:
                    with pytest.raises(ty.DTypeError, match="strict"):
                        x * y


@pytest.mark.parametrize("mode", ["standard", "torch", "strict"])
def test_numbers_are_weak_in_every_mode(mode):
    with_numbers = {
        ty.bool: (ty.bool, ty.int64, ty.float32, ty.complex64),
        ty.int4: (ty.int4, ty.int4, ty.float32, ty.complex64),
        ty.uint64: (ty.uint64, ty.uint64, ty.float32, ty.complex64),
        ty.float8: (ty.float8, ty.float8, ty.float8, ty.complex64),
        ty.float64: (ty.float64, ty.float64, ty.float64, ty.complex128),
        ty.complex64: (ty.complex64,) * 4,
    }
    with ty.options(promotion=mode):
        for dtype, results in with_numbers.items():
            assert tuple((ty.ones(2, dtype=dtype) * n).dtype for n in (True, 1, 1.0, 1j)) == results


@pytest.mark.parametrize("mode", ["standard", "torch", "strict"])
def test_some_dtypes_never_mix(mode):
    pairs = [*itertools.product(dtypes.QUANTIZED, dtypes.ALL), (ty.uint64, ty.int8)]
    with ty.options(promotion=mode):
        for (left, right), shape in itertools.product(pairs, [(), (2,)]):
            if left is not right:
                with pytest.raises(ty.DTypeError, match="astype"):
                    ty.ones(shape, dtype=left) + ty.ones(2, dtype=right)


@pytest.mark.peers
def test_torch_promotion_equals_pytorch_in_every_tier():
    torch = pytest.importorskip("torch")
    operands = [(number, number) for number in (True, 1, 1.0, 1j)] + [
        (ty.ones(shape, dtype=dtype), torch.ones(shape, dtype=getattr(torch, dtype.name)))
        for dtype in dtypes.ALL
        if dtype is not ty.int4
        for shape in ((), (2,))
    ]
    with ty.options(promotion="torch"):
        for (a, their_a), (b, their_b) in itertools.product(operands, repeat=2):
            held = {x.dtype for x in (a, b) if isinstance(x, ty.Tensor)}
            if (len(held) == 2 and not held.isdisjoint(dtypes.QUANTIZED)) or (
                ty.uint64 in held and not held.isdisjoint(dtypes.SIGNED)
            ):
                continue  # Refused in every mode.
            try:
                theirs = str(torch.result_type(their_a, their_b))
            except RuntimeError:  # PyTorch does not mix these, so there is nothing to agree with.
                assert held & {ty.uint16, ty.uint32, ty.uint64, *dtypes.QUANTIZED}
                continue
            ours = f"torch.{ty.result_type(a, b)}"
            assert ours == theirs.replace("complex32", "complex64"), (a, b)
