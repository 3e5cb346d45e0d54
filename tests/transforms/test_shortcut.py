import gc
import weakref

import pytest

import tarry as ty
from tarry import nn

# The first call traces, the second leaves a shortcut, and the third takes it.
CALLS = range(3)


def test_numbers_are_taken_afresh_and_guarded():
    def put(row, position, value, negates):
        row[position] = -value if negates else value
        return row[: position + 1] * (2 if value > 0 else 3)

    compiled, found, expected = ty.compile(put), ty.zeros(4), ty.zeros(4)
    for arguments in [(k, k - 1.5, flag) for flag in (False, True) for k in (*range(4), -2)] * 2:
        assert compiled(found, *arguments).tolist() == put(expected, *arguments).tolist()
    assert compiled._shortcuts and found.tolist() == expected.tolist()
    with pytest.raises(IndexError):
        compiled(found, 4, 1.0, False)


def test_aliasing_that_only_a_later_call_has_is_seen():
    captured = ty.zeros(1)

    @ty.compile
    def bump(a, b):
        a += 1
        return b + captured

    for _ in CALLS:
        assert bump(ty.zeros(1), ty.zeros(1)).tolist() == [0]
    same = ty.zeros(1)
    assert bump(same, same).tolist() == [1]
    assert bump(captured, ty.zeros(1)).tolist() == [1]


def test_views_and_pending_arguments_are_served():
    compiled, x = ty.compile(lambda x: (x * 2, x[::-1])), ty.arange(4)
    for view in (lambda x: x + 1, lambda x: x[1:], lambda x: x.reshape(2, 2)):
        for _ in CALLS:
            argument = view(x)
            doubled, flipped = compiled(argument)
            assert doubled.tolist() == (argument * 2).tolist()
            assert flipped.tolist() == argument[::-1].tolist()
            assert ty.shares_memory(flipped, argument)


def test_a_module_that_was_passed_is_freed_and_not_mistaken_for_the_next():
    compiled, x = ty.compile(lambda layer, x: layer(x)), ty.ones(2)
    for _ in range(2):
        layer = nn.Linear(2, 1)
        for _ in CALLS:
            assert compiled(layer, x).tolist() == pytest.approx(layer(x).tolist())
        weight = weakref.ref(layer.weight)
        del layer
        gc.collect()
        assert weight() is None and not compiled._shortcuts


def test_a_result_knows_the_line_of_the_call():
    compiled, x = ty.compile(lambda x: x + 1), ty.ones(2)
    for _ in CALLS:
        made = compiled(x)
    with pytest.raises(ty.ShapeError, match=r"made = compiled\(x\)"):
        made + ty.ones(3)
