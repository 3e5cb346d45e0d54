"""The primitive table.

Primitives are strict: operands already agree in shape and dtype. Passes switch on the family.
`ir.build` has one constructor for each, which documents its operands and attributes.
"""

from dataclasses import dataclass
from enum import Enum, auto

from tarry.core import dtypes
from tarry.core.dtypes import (
    ALL,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    ORDERED,
    REALS,
    UNSIGNED,
    DType,
    bool_,
)


class Family(Enum):
    INPUT = auto()
    """Elements that are in memory before the program runs."""
    GENERATOR = auto()
    """Elements that follow from their position alone."""
    ELEMENTWISE = auto()
    MOVEMENT = auto()
    """Each element is one element of the first operand."""
    ASSEMBLY = auto()
    """The result is put together in memory from parts."""
    REDUCTION = auto()
    SWEEP = auto()
    """The result has the operand's shape, and each element depends on a whole line of it."""
    CHECK = auto()
    """Passes its operand through, and fails whatever depends on it if a condition is broken."""
    HOST = auto()
    """Python runs it between two programs, so no back end sees it."""
    PLACEMENT = auto()
    """Says which devices have a value, or passes it between them. Only `xla` sees it."""


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    name: str
    family: Family
    arity: int | None
    """The number of operands, where it is fixed."""
    dtypes: tuple[DType, ...] = ALL
    """What the last operand may hold."""
    cost: int = 0
    """Rough vector instructions an element, for the scheduler's estimates."""
    is_predicate: bool = False

    def __repr__(self) -> str:
        return self.name


BY_NAME: dict[str, Primitive] = {}


def _define(
    name: str,
    family: Family,
    arity: int | None,
    dtypes: tuple[DType, ...] = ALL,
    cost: int = 0,
    is_predicate: bool = False,
) -> Primitive:
    BY_NAME[name] = Primitive(name, family, arity, dtypes, cost, is_predicate)
    return BY_NAME[name]


def _elementwise(name: str, arity: int, dtypes: tuple[DType, ...], cost: int = 1) -> Primitive:
    return _define(name, Family.ELEMENTWISE, arity, dtypes, cost)


def _comparison(name: str, dtypes: tuple[DType, ...] = ALL) -> Primitive:
    return _define(name, Family.ELEMENTWISE, 2, dtypes, cost=1, is_predicate=True)


_BITS = (bool_, *INTEGERS)

DATA = _define("data", Family.INPUT, 0)
PARAMETER = _define("parameter", Family.INPUT, 0)

CONSTANT = _define("constant", Family.GENERATOR, 0)
SCALAR = _define("scalar", Family.GENERATOR, 0)
SIZE = _define("size", Family.GENERATOR, 0)
IOTA = _define("iota", Family.GENERATOR, 0)

CONVERT = _elementwise("convert", 1, ALL, cost=0)
BITCAST = _elementwise("bitcast", 1, REALS, cost=0)
SELECT = _elementwise("select", 3, ALL)

NEGATE = _elementwise("negate", 1, NUMBERS)
ABS = _elementwise("abs", 1, REALS)
ADD = _elementwise("add", 2, NUMBERS)
SUBTRACT = _elementwise("subtract", 2, NUMBERS)
MULTIPLY = _elementwise("multiply", 2, NUMBERS)
DIVIDE = _elementwise("divide", 2, INEXACT, cost=5)
FLOOR_DIVIDE = _elementwise("floor_divide", 2, REALS, cost=40)
REMAINDER = _elementwise("remainder", 2, REALS, cost=40)
POWER = _elementwise("power", 2, NUMBERS, cost=80)
MAXIMUM = _elementwise("maximum", 2, ORDERED, cost=2)
MINIMUM = _elementwise("minimum", 2, ORDERED, cost=2)

NOT = _elementwise("not", 1, _BITS)
AND = _elementwise("and", 2, _BITS)
OR = _elementwise("or", 2, _BITS)
XOR = _elementwise("xor", 2, _BITS)
SHIFT_LEFT = _elementwise("shift_left", 2, INTEGERS, cost=2)
SHIFT_RIGHT = _elementwise("shift_right", 2, INTEGERS, cost=2)

EQUAL = _comparison("equal")
NOT_EQUAL = _comparison("not_equal")
LESS = _comparison("less", ORDERED)
LESS_EQUAL = _comparison("less_equal", ORDERED)

FLOOR = _elementwise("floor", 1, FLOATS)
CEIL = _elementwise("ceil", 1, FLOATS)
TRUNC = _elementwise("trunc", 1, FLOATS)
ROUND = _elementwise("round", 1, FLOATS)
SQRT = _elementwise("sqrt", 1, INEXACT, cost=6)
EXP = _elementwise("exp", 1, INEXACT, cost=16)
EXPM1 = _elementwise("expm1", 1, INEXACT, cost=20)
LOG = _elementwise("log", 1, INEXACT, cost=24)
LOG1P = _elementwise("log1p", 1, INEXACT, cost=30)
LOG2 = _elementwise("log2", 1, INEXACT, cost=24)
LOG10 = _elementwise("log10", 1, INEXACT, cost=24)
SIN = _elementwise("sin", 1, INEXACT, cost=24)
COS = _elementwise("cos", 1, INEXACT, cost=24)
TAN = _elementwise("tan", 1, INEXACT, cost=32)
ASIN = _elementwise("asin", 1, INEXACT, cost=28)
ACOS = _elementwise("acos", 1, INEXACT, cost=28)
ATAN = _elementwise("atan", 1, INEXACT, cost=28)
ATAN2 = _elementwise("atan2", 2, FLOATS, cost=40)
SINH = _elementwise("sinh", 1, INEXACT, cost=32)
COSH = _elementwise("cosh", 1, INEXACT, cost=24)
TANH = _elementwise("tanh", 1, INEXACT, cost=20)
ASINH = _elementwise("asinh", 1, INEXACT, cost=48)
ACOSH = _elementwise("acosh", 1, INEXACT, cost=48)
ATANH = _elementwise("atanh", 1, INEXACT, cost=40)
ERF = _elementwise("erf", 1, FLOATS, cost=28)

REAL = _elementwise("real", 1, dtypes.COMPLEX, cost=0)
IMAG = _elementwise("imag", 1, dtypes.COMPLEX, cost=0)
COMPLEX = _elementwise("complex", 2, FLOATS, cost=0)

RESHAPE = _define("reshape", Family.MOVEMENT, 1)
TRANSPOSE = _define("transpose", Family.MOVEMENT, 1)
BROADCAST = _define("broadcast", Family.MOVEMENT, 1)
SLICE = _define("slice", Family.MOVEMENT, 1)
SLIDE = _define("slide", Family.MOVEMENT, 1)
GATHER = _define("gather", Family.MOVEMENT, None, cost=4)

CONCAT = _define("concat", Family.ASSEMBLY, None)
UPDATE_SLICE = _define("update_slice", Family.ASSEMBLY, 2)
SCATTER = _define("scatter", Family.ASSEMBLY, None)

REDUCE = _define("reduce", Family.REDUCTION, None)
DOT = _define("dot", Family.REDUCTION, 2, NUMBERS)
CONV = _define("conv", Family.REDUCTION, 2, REALS)
CONTRACTIONS = (DOT, CONV)

SCAN = _define("scan", Family.SWEEP, 1)
ARGSORT = _define("argsort", Family.SWEEP, 1, UNSIGNED)

CHECK_INDEX = _define("check_index", Family.CHECK, 1)

HOST_CALL = _define("host_call", Family.HOST, None)
HOST_RESULT = _define("host_result", Family.HOST, 1)
MEASURE = _define("measure", Family.HOST, 1)

# Their constructors are in `ir.placement`.
SHARD = _define("shard", Family.PLACEMENT, 1)
SHARD_LIKE = _define("shard_like", Family.PLACEMENT, 2)
TO_LOCAL = _define("to_local", Family.PLACEMENT, 1)
TO_GLOBAL = _define("to_global", Family.PLACEMENT, 1)
SHARD_INDEX = _define("shard_index", Family.PLACEMENT, 0, (dtypes.int64,))
ALL_REDUCE = _define("all_reduce", Family.PLACEMENT, 1)
ALL_GATHER = _define("all_gather", Family.PLACEMENT, 1)
REDUCE_SCATTER = _define("reduce_scatter", Family.PLACEMENT, 1, NUMBERS)
