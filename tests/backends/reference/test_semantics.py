"""The oracle's own oracle is Python's integers and fractions, and tables worked out by hand."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from tarry.backends.reference import backend
from tarry.core import dtypes
from tarry.core.dtypes import bfloat16, float16, float32, float64, int8, int64
from tarry.core.sizes import Symbol
from tarry.ir import build, combiners, primitives
from tarry.ir.combiners import Combiner
from tarry.ir.literal import Literal
from tarry.ir.primitives import Family
from tests.support.nodes import apply, data, interpret, total

pytestmark = pytest.mark.filterwarnings("error")
inf, nan = math.inf, math.nan
ELEMENTWISE = [
    each
    for each in primitives.BY_NAME.values()
    if each.family is Family.ELEMENTWISE
    and each.name not in ("convert", "bitcast", "select", "real", "imag", "complex")
]


def value(node, sizes=None):
    return interpret([node], sizes)[0]


def floats(node):
    return repr(value(node).astype(np.float64).tolist())


def edges(dtype):
    if dtype.is_float:
        return [0.0, -0.0, 1.0, -2.5, 60000.0, inf, -inf, nan]
    near = [dtype.lowest, dtype.highest, -2, -1, 0, 1, 2, 3, dtype.bits - 1, dtype.bits]
    return [each for each in near if dtype.lowest <= each <= dtype.highest]


def test_every_primitive_that_reaches_a_back_end_has_a_rule():
    others = {each for each in primitives.BY_NAME.values() if each.family is not Family.ELEMENTWISE}
    others -= {each for each in others if each.family is Family.PLACEMENT}  # These run on xla.
    assert others - backend.RULES.keys() == {
        primitives.DATA,
        primitives.CHECK_INDEX,
        primitives.HOST_CALL,
        primitives.HOST_RESULT,
        primitives.MEASURE,
    }


@pytest.mark.parametrize("primitive", ELEMENTWISE, ids=repr)
def test_every_dtype_runs_without_warnings_and_alike_at_any_rank(primitive):
    for dtype in primitive.dtypes:
        columns = [edges(dtype), edges(dtype)[::-1]][: primitive.arity]
        together = value(build.elementwise(primitive, *(data(each, dtype) for each in columns)))
        for position, row in enumerate(zip(*columns)):
            alone = value(build.elementwise(primitive, *(data(each, dtype) for each in row)))
            assert repr(alone.item()) == repr(together[position].item())


def power(base, exponent, bits):
    if exponent >= 0:
        return pow(base, exponent, 1 << bits)
    return base ** (exponent % 2) if abs(base) == 1 else 0


INTEGER_RULES = {
    "floor_divide": lambda a, b, bits: a // b if b else 0,
    "remainder": lambda a, b, bits: a % b if b else 0,
    "multiply": lambda a, b, bits: a * b,
    "power": power,
    "shift_left": lambda a, b, bits: a << b if 0 <= b < bits else 0,
    "shift_right": lambda a, b, bits: a >> b if 0 <= b < bits else -(a < 0),
}


@pytest.mark.parametrize("name", INTEGER_RULES)
@pytest.mark.parametrize("dtype", dtypes.INTEGERS, ids=repr)
def test_integer_edges(name, dtype):
    pairs = list(itertools.product(edges(dtype), repeat=2))
    exact = [INTEGER_RULES[name](a, b, dtype.bits) for a, b in pairs]
    wrapped = [(each - dtype.lowest) % (1 << dtype.bits) + dtype.lowest for each in exact]
    assert value(apply(name, *(data(each, dtype) for each in zip(*pairs)))).tolist() == wrapped


@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_float_division_is_pythons(name):
    pairs = list(itertools.product([7.5, -7.5, 0.0, -0.0, 1.0], [2.0, -2.0, 0.1, inf, -inf]))
    rule = operator.floordiv if name == "floor_divide" else operator.mod
    found = floats(apply(name, *(data(each) for each in zip(*pairs))))
    # Beside an infinity the array API standard takes the limit, where Python floors it.
    is_limit = [name == "floor_divide" and math.isinf(b) for _, b in pairs]
    assert found == repr([a / b if limit else rule(a, b) for (a, b), limit in zip(pairs, is_limit)])


@pytest.mark.parametrize("dtype", dtypes.INTEGERS, ids=repr)
def test_float_to_int_saturates(dtype):
    numbers = [-1e30, -(2.0**63), -129.5, -0.9, 1.9, 255.5, 2.0**31, 2.0**63, 2.0**64, 1e30]
    expected = [min(max(int(each), dtype.lowest), dtype.highest) for each in numbers]
    found = value(build.convert(data([*numbers, nan, inf, -inf], float32), dtype))
    assert found.tolist() == [*expected, 0, dtype.highest, dtype.lowest]
    assert value(build.convert(data(inf, bfloat16), dtype)).item() == dtype.highest


@pytest.mark.parametrize("source", [float64, int64, dtypes.int32], ids=repr)
def test_conversion_to_bfloat16_rounds_once(source):
    for exponent in (28, 30) if source is dtypes.int32 else (30, 50) + (62,) * (source is int64):
        ulp = 1 << (exponent - 7)
        ties = [(1 << exponent) + step * ulp + ulp // 2 for step in (0, 1)]
        numbers = [sign * (tie + off) for tie in ties for off in (-1, 0, 1) for sign in (1, -1)]
        expected = [float(round(Fraction(each, ulp)) * ulp) for each in numbers]
        assert floats(build.convert(data(numbers, source), bfloat16)) == repr(expected)


def test_conversion_to_bfloat16_at_the_ends_of_the_range():
    x = data([1e300, -1e300, 1e-300, -1e-300, nan, -inf])
    assert floats(build.convert(x, bfloat16)) == repr([inf, -inf, 0.0, -0.0, nan, -inf])


def test_scalars_round_once():
    assert floats(build.scalar(1 + 2**-8 + 2**-40, (), bfloat16)) == repr(1 + 2**-7)
    assert floats(build.scalar(1 + 2**-11 + 2**-40, (), float16)) == repr(1 + 2**-10)
    assert floats(build.scalar(1e300, (2,), float32)) == "[inf, inf]"


def test_each_narrow_operation_rounds():
    assert floats(apply("subtract", apply("add", data([256.0], bfloat16), 1.0), 256.0)) == "[0.0]"


def test_extremes_propagate_nan_and_take_the_second_of_two_zeros():
    a, b = data([nan, 1.0, 0.0, -0.0]), data([1.0, nan, -0.0, 0.0])
    assert floats(apply("maximum", a, b)) == "[nan, nan, -0.0, 0.0]"
    assert floats(apply("minimum", a, b)) == "[nan, nan, -0.0, 0.0]"


def test_a_power_of_one_half_is_not_a_square_root():
    assert floats(apply("power", data([-inf, -0.0, 4.0]), 0.5)) == "[inf, 0.0, 2.0]"


def test_erf():
    assert value(apply("erf", data([0.5, -inf]))).tolist() == [math.erf(0.5), -1.0]


def test_movement():
    x = data(np.arange(12).reshape(3, 4))
    assert value(build.slice_(x, (2, 3), (-2, -1), (2, 2))).tolist() == [[11, 10], [3, 2]]
    rows, columns = data([-5, 9]), data([1, 2])
    assert value(build.gather(x, [columns, rows], (1, 0))).tolist() == [1, 10]
    assert value(build.gather(x, [data(3)], (1,))).tolist() == [3, 7, 11]
    updated = build.update_slice(data([0, 0, 0, 0]), data([1, 2]), (2,), (-2,))
    assert value(build.concat([updated, build.iota((2,), 0)], 0)).tolist() == [2, 0, 1, 0, 0, 1]
    assert value(build.bitcast(data(1.0, float32), dtypes.int32)).item() == 0x3F800000


def test_sums_are_pairwise_and_start_from_the_identity():
    assert value(total(build.constant(0.1, (1 << 20,), float32))) == pytest.approx(104857.6, 1e-6)
    assert value(total(data(np.ones((2, 0))), (1,))).tolist() == [0.0, 0.0]
    assert value(total(data([100, 100], int8))).item() == -56


def test_argmax_takes_the_first_nan_or_the_first_of_equals():
    x = data([[1.0, nan, 9.0, nan], [3.0, 7.0, 7.0, 2.0], [-inf] * 4])
    combiner = combiners.locating(primitives.MAXIMUM, float64)
    assert value(build.reduce([x, build.iota((3, 4), 1)], (1,), combiner)[1]).tolist() == [1, 1, 0]


def test_any_combiner():
    def add_modulo_seven(a, b):
        return [apply("remainder", apply("add", a, b), build.constant(7, (), int64))]

    combiner = Combiner.of("modular", [Literal.of(0, int64)], add_modulo_seven)
    x = np.arange(30).reshape(2, 3, 5)
    found = value(build.reduce([data(x)], (0, 2), combiner)[0])
    assert found.tolist() == (x.sum(axis=(0, 2)) % 7).tolist()


def test_slide_and_argsort():
    x = data([[1, 2], [3, 4], [5, 6]])
    assert value(build.slide(x, 0, 2)).tolist() == [[[1, 3], [2, 4]], [[3, 5], [4, 6]]]
    assert value(build.argsort(data([2, 1, 2, 1], dtypes.uint8))).tolist() == [1, 3, 0, 2]


def test_scatter_clamps_and_goes_in_order():
    base, values = data([[0.0, 0.0, 0.0], [1.0, 1.0, 1.0]]), data([[1e30, 2], [-1e30, 3], [5, 4]])
    operands = (base, values, [data([2, 7, 2])], (1,))
    assert value(build.scatter(*operands)).tolist() == [[0, 0, 5], [1, 1, 4]]
    for name, expected in (("add", [5, 10]), ("maximum", [1e30, 4])):
        combiner = combiners.folding(primitives.BY_NAME[name], float64)
        assert value(build.scatter(*operands, combiner))[:, 2].tolist() == expected
    nothing = build.scatter(data([1]), data([], int64), [data([], int64)], (0,))
    assert value(nothing).tolist() == [1]


@pytest.mark.parametrize(
    ("name", "dtype", "numbers", "expected"),
    [
        ("add", float32, [2.0**24, 1.0, 1.0], [2.0**24] * 3),
        ("add", bfloat16, [256.0, 1.0, 1.0], [256.0] * 3),
        ("multiply", int8, [4, 32, 2], [4.0, -128.0, 0.0]),
        ("maximum", float32, [1.0, nan, 2.0], [1.0, nan, nan]),
    ],
)
def test_scan_goes_in_order(name, dtype, numbers, expected):
    combiner = combiners.folding(primitives.BY_NAME[name], dtype)
    assert floats(build.scan(data([numbers], dtype), 1, combiner)) == repr([expected])


def test_empty_contraction():
    assert value(build.dot(data(np.ones((1, 0))), data(np.ones((0, 2))))).tolist() == [[0.0, 0.0]]


@pytest.mark.parametrize("length", [0, 1, 4])
def test_symbolic_sizes(length):
    n = Symbol("n")
    backwards = build.slice_(build.iota((2 * n,), 0), (2 * n - 1,), (-2,), (n,))
    found = value(apply("add", backwards, build.size(n, (n,))), {n: length})
    assert found.tolist() == (np.arange(2 * length)[::-2] + length).tolist()
