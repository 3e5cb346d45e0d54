import operator
import random

import pytest

from tarry.core import sizes
from tarry.core.sizes import Symbol, Variable

N, M = Symbol("n"), Symbol("m", 1, 9)
ROW, COLUMN = Variable("row", N), Variable("column", M)


def random_values(rng):
    n, m = rng.randint(1, 12), rng.randint(1, 9)
    return {N: n, M: m, ROW: rng.randrange(n), COLUMN: rng.randrange(m)}


def random_size(rng, depth):
    """A size, and a function that works it out with Python's integers."""
    if depth == 0:
        leaf = rng.choice([N, M, ROW, COLUMN, ROW * M + COLUMN, rng.randint(-4, 8)])
        return leaf, lambda values: sizes.evaluate(leaf, values)
    left, find_left = random_size(rng, depth - 1)
    build, compute = rng.choice(
        [(each, each) for each in (operator.add, operator.sub, operator.mul)]
        + [(sizes.minimum, min), (sizes.maximum, max)]
        + [(sizes.floor_divide, operator.floordiv), (sizes.modulo, operator.mod)] * 2
    )
    if compute in (operator.floordiv, operator.mod):
        right = rng.choice([2, 3, 4, -3, M, 2 * M, M + 1, M * M, -M])
        return build(left, right), lambda v: compute(find_left(v), sizes.evaluate(right, v))
    right, find_right = random_size(rng, rng.randrange(depth))
    return build(left, right), lambda values: compute(find_left(values), find_right(values))


@pytest.mark.parametrize("seed", range(4))
def test_simplification_bounds_and_proofs_agree_with_integers(seed):
    rng = random.Random(seed)
    for _ in range(300):
        (a, find_a), (b, find_b) = random_size(rng, 3), random_size(rng, 2)
        is_proved = sizes.at_most(a, b)
        evaluate = sizes.evaluator([a, b], [N, M, ROW, COLUMN])
        for values in (random_values(rng) for _ in range(8)):
            assert evaluate(*values.values()) == (find_a(values), find_b(values)), (a, b, values)
            assert sizes.substitute(a, values) == sizes.evaluate(a, values) == find_a(values)
            assert sizes.bounds(a)[0] <= find_a(values) <= sizes.bounds(a)[1], (a, values)
            assert not is_proved or find_a(values) <= find_b(values), (a, b, values)


def test_equal_polynomials_are_one_object():
    assert (N + M) * (N - M) is N * N - M * M
    assert N + 3 - N == 3


def test_a_flat_index_divides_back_into_its_parts():
    flat = ROW * M + COLUMN
    assert (flat // M, flat % M) == (ROW, COLUMN)
    assert sizes.at_most(flat + 1, N * M)


def test_a_size_may_be_zero():
    assert not sizes.at_most(1, N)
    with pytest.raises(TypeError, match="not known"):
        bool(N)


def test_a_proof_about_many_minima_gives_up_early(monkeypatch):
    tried = []
    lower_bounds = sizes._lower_bounds
    monkeypatch.setattr(
        sizes, "_lower_bounds", lambda size: tried.append(size) or lower_bounds(size)
    )
    total = sizes.total(sizes.minimum(N, k) for k in range(2, 14))
    tried.clear()
    assert not sizes.at_most(total, 0)
    assert len(tried) <= sizes.MOST_ATTEMPTS
    assert sizes.at_most(total, 12 * N)


def test_dividing_by_a_symbol_that_can_only_be_zero_gives_zero():
    zero = Symbol("zero", 0, 0)
    assert sizes.evaluate(M // zero, {M: 5, zero: 0}) == 0
