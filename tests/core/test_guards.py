import pytest

import tarry as ty
from tarry.core import guards
from tarry.core.sizes import Symbol


def test_what_the_bounds_decide_leaves_no_guard():
    n = Symbol("n", hint=5)
    with guards.noting(guards.Guards()) as noted:
        assert guards.at_most(0, n) and guards.less(n, n + 1) and not guards.equal(n + 2, 1)
    assert not noted.conditions


def test_a_guard_holds_for_just_the_values_that_give_the_same_answers():
    n = Symbol("n", hint=5)
    with guards.noting(guards.Guards()) as noted:
        assert guards.less(n, 8) and not guards.at_most(n, 2) and not guards.equal(n, 4)
    assert [k for k in range(12) if noted.check({n: k}, []) is not None] == [3, 5, 6, 7]


def test_equalities_are_solved():
    a, b, c = Symbol("a", hint=4), Symbol("b", hint=3), Symbol("c", hint=9)
    with guards.noting(guards.Guards()) as noted:
        assert guards.equal(a, b + 1) and guards.pin(b) == 3 and guards.less(a, c)
    assert noted.solved() == {a: 4, b: 3}


def test_nothing_is_assumed_outside_a_trace():
    with pytest.raises(ty.TraceError):
        guards.less(Symbol("n"), 3)
