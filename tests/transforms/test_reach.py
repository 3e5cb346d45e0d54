"""Roundabout ways to reach state. The oracle is the same function, run plainly."""

import array
import collections
import configparser
import contextvars
import dataclasses
import enum
import sys
import types
import typing
import weakref

import numpy as np
import pytest

import tarry as ty

pytestmark = pytest.mark.usefixtures("on_reference")

SCALE = 2.0


@dataclasses.dataclass
class Batch:
    x: object

    def scaled(self):
        return self.x * SCALE


class Pair(typing.NamedTuple):
    x: object

    def scaled(self):
        return self.x * SCALE


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2

    def factor(self):
        return SCALE * self.value


class Scaling(type):
    @property
    def factor(cls):
        return SCALE


class Plain(metaclass=Scaling):
    def _fill(self, x):
        x[...] = SCALE

    filled = property(fset=_fill)


def through_a_setter(x):
    Plain().filled = x
    return x


def through_an_import(x):
    import settings_of_the_user

    return x * settings_of_the_user.factor


def through_an_imported_name(x):
    from settings_of_the_user import factor

    return x * factor


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda batch: batch.scaled(), Batch),
        (lambda pair: pair.scaled(), Pair),
        (lambda pair: pair[0] * pair[1].factor(), lambda x: (x, Mode.FAST)),
        (lambda table: sum(x * k.factor() for k, x in table.items()), lambda x: {Mode.FAST: x}),
        (lambda x: x * Mode.EXACT.factor(), ty.asarray),
        (lambda x: x * Plain.factor, ty.asarray),
        (lambda x: x * globals()["SCALE"], ty.asarray),
        (through_a_setter, ty.asarray),
        (through_an_import, ty.asarray),
        (through_an_imported_name, ty.asarray),
    ],
)
def test_a_global_is_seen_however_it_is_reached(function, argument, monkeypatch):
    settings = types.ModuleType("settings_of_the_user")
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    compiled = ty.compile(function)
    for scale in (2.0, 2.0, 2.0, 3.0, 4.0):
        settings.factor = scale
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert compiled(argument(ty.ones(()))).item() == function(argument(ty.ones(()))).item()


def test_the_methods_of_a_declared_dataclass_are_rechecked(monkeypatch):
    executable = ty.compile(lambda b: b.scaled(), args=[Batch(ty.InputInfo((), ty.float32))])
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert executable(Batch(ty.ones(()))).item() == 5.0


def test_a_captured_enum_takes_one_trace_for_each_value(traces):
    mode = None
    compiled = ty.compile(lambda x: x * mode.factor())
    for member in [*Mode] * 3:
        mode = member
        assert compiled(ty.ones(())).item() == mode.factor()
    assert traces() == 2


def parsed():
    parser = configparser.ConfigParser()
    parser["run"] = {"k": "2"}
    return parser


def weakly_held():
    held = with_k()
    return weakref.ref(held), lambda: setattr(held, "k", 7.0)


def matched(holder):
    match holder:
        case Plain(k=value):
            return value


def with_k():
    made = Plain()
    made.k = 2.0
    return made


def set_first(holder):
    holder[0] = 7.0


def set_k(holder):
    holder.k = 7.0


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: array.array("d", [2]), lambda h: h[0], set_first),
        (lambda: collections.ChainMap({0: 2.0}), lambda h: h[0], set_first),
        (parsed, lambda h: h.getfloat("run", "k"), lambda h: h.set("run", "k", "7")),
        (lambda: contextvars.ContextVar("k"), lambda h: h.get(2.0), lambda h: h.set(7.0)),
        (lambda: np.array([{0: 2.0}]), lambda h: h[0][0], lambda h: set_first(h[0])),
        (lambda: {Plain(): 0}, lambda h: getattr(*h, "k", 2.0), lambda h: set_k(*h)),
        (lambda: types.ModuleType("of_the_user"), lambda h: getattr(h, "k", 2.0), set_k),
        (lambda: lambda: None, lambda h: getattr(h, "k", 2.0), set_k),
        (with_k, matched, set_k),
        (weakly_held, lambda h: h[0]().k, lambda h: h[1]()),
    ],
)
def test_a_change_in_an_uncommon_holder_is_seen(make, read, change):
    held = make()
    compiled = ty.compile(lambda x: x * read(held))
    assert compiled(ty.ones(())).item() == 2.0
    change(held)
    assert compiled(ty.ones(())).item() == 7.0


def in_an_array(state):
    state.array[0] += 1
    return float(state.array[0])


def in_an_inner_list(state):
    state.lists[0][0] += 1
    return state.lists[0][0]


def in_a_chained_assignment(state):
    step = state.step = state.step + 1
    return step


def in_an_exchange(state):
    old, state.step = state.step, state.later.pop(0)
    return old + 1


def through_a_helper(state):
    seen = []

    def advanced(step):
        seen.append(step + 1)
        return step + 1

    state.step = advanced(state.step)
    return seen[0]


@pytest.mark.parametrize(
    "advance",
    [in_an_array, in_an_inner_list, in_a_chained_assignment, in_an_exchange, through_a_helper],
)
def test_state_that_advances_is_not_taken_for_a_counter(advance):
    state = types.SimpleNamespace(step=0, array=np.zeros(1), lists=[[0]], later=[1, 2, 3, 4])
    compiled = ty.compile(lambda x: x * advance(state))
    assert [compiled(ty.ones(())).item() for _ in range(4)] == [1, 2, 3, 4]


def test_an_attribute_that_only_counts_causes_no_trace(traces):
    state = types.SimpleNamespace(calls=0)

    @ty.compile
    def function(x):
        state.calls += 1
        return x + 1

    for _ in range(3):
        function(ty.ones(()))
        state.calls = 0
    assert traces() == 1


def test_each_call_returns_its_own_copy_of_an_array_that_the_function_made():
    compiled = ty.compile(lambda x: (x + 1, np.zeros(2)))
    for _ in range(3):
        _, made = compiled(ty.ones(()))
        assert made.tolist() == [0, 0]
        made += 1
