"""A compiled function never goes stale silently."""

import functools
import sys
import types

import numpy as np
import pytest

import tarry as ty
from tarry import nn
from tarry.transforms import snapshot

pytestmark = pytest.mark.usefixtures("on_reference")

SCALE = 2.0


def scaled(x):
    return x * SCALE


class Holder:
    default = 2.0

    def __init__(self, **attributes):
        vars(self).update(attributes)

    @property
    def doubled(self):
        return 2 * self.value


class Slotted:
    __slots__ = ("value",)


class Tree(Holder):
    __tarry_tree__ = True


def test_a_global_is_rechecked_through_the_functions_that_name_it(monkeypatch, traces):
    compiled = ty.compile(lambda x: sum(functools.partial(scaled, x)() for _ in "a"))
    for scale in (2.0, 3.0, 2.0, float("3")):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        assert compiled(ty.ones(())).item() == scale
    assert traces() == 2


def slotted():
    made = Slotted()
    made.value = 2.0
    return made


def a_module():
    made = types.ModuleType("settings_of_the_user")
    made.value = 2.0
    return made


def set_value(holder):
    holder.value = 7.0


def set_first(holder):
    holder[0] = 7.0


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: Holder(value=2.0), lambda h: h.value, set_value),
        (lambda: Holder(value=2.0), lambda h: h.doubled, set_value),
        (lambda: Holder(value=2.0), lambda h: getattr(h, "VALUE".lower()), set_value),
        (lambda: Holder(), lambda h: getattr(h, "value", 2.0), set_value),
        (lambda: Holder(), lambda h: h.default, lambda h: setattr(h, "default", 7.0)),
        (lambda: Holder(value=ty.ones(())), lambda h: h.value, set_value),
        (
            lambda: Tree(parts=[Tree(value=2.0)]),
            lambda h: h.parts[0].value,
            lambda h: set_value(h.parts[0]),
        ),
        (lambda: types.SimpleNamespace(value=2.0), lambda h: h.value, set_value),
        (slotted, lambda h: h.value, set_value),
        (a_module, lambda h: h.value, set_value),
        (lambda: [2.0], sum, lambda h: h.append(5.0)),
        (lambda: {0: 2.0}, lambda h: h[0], set_first),
        (lambda: np.ones(1), lambda h: ty.asarray(h)[0], set_first),
        (lambda: ty.ones(1), lambda h: h[0], set_first),
    ],
)
def test_a_change_to_anything_captured_is_seen(make, read, change):
    held = make()

    def function(x):
        return x * read(held)

    compiled, x = ty.compile(function), ty.ones(())
    first = compiled(x).item()
    change(held)
    assert compiled(x).item() == function(x).item() != first


def test_closure_variables_are_rechecked_but_tensors_are_only_read(traces):
    weight, power = ty.ones(()), 1
    compiled = ty.compile(lambda x: (x * weight) ** power)
    assert compiled(ty.asarray(2.0)).item() == 2
    weight *= 2
    assert (compiled(ty.asarray(2.0)).item(), traces()) == (4, 1)
    power = 2
    assert compiled(ty.asarray(2.0)).item() == 16


def test_counters_and_unrelated_attributes_cause_no_retrace():
    calls, log, counts, holder = 0, [], {"calls": 0}, Holder(seen=0, history=[])

    @ty.compile
    def function(x):
        nonlocal calls
        calls += 1
        counts["calls"] += 1
        holder.seen = holder.seen + 1
        log.append("traced")
        return x + 1

    for _ in range(3):
        holder.history.append(function(ty.ones(1)))
    assert (calls, log, counts, holder.seen) == (1, ["traced"], {"calls": 1}, 1)


def test_state_that_the_function_reads_and_advances_is_never_stale():
    cache = Holder(rows=ty.zeros(8), position=0)

    @ty.compile
    def append(x):
        cache.rows[cache.position : cache.position + x.shape[0]] = x
        cache.position += x.shape[0]

    for value, length in enumerate([1, 1, 2, 3, 1], 1):
        append(ty.full(length, float(value)))
    assert (cache.rows.tolist(), cache.position) == ([1, 2, 3, 3, 4, 4, 4, 5], 8)


def test_a_table_made_at_the_first_call_is_captured_from_then_on(traces):
    tables = {}

    @ty.compile
    def function(x):
        if 0 not in tables:
            tables[0] = ty.ones(())
        return x * tables[0]

    for expected in (1, 2, 4, 8):
        assert function(ty.ones(())).item() == expected
        tables[0] *= 2
    assert traces() == 2


def test_rebinding_to_a_traced_tensor_is_refused_and_undone():
    holder = Holder(hidden=ty.ones(2))

    @ty.compile
    def function(x):
        holder.hidden = holder.hidden + x

    with pytest.raises(ty.TraceError, match="sets 'hidden'"):
        function(ty.ones(2))
    assert holder.hidden.tolist() == [1, 1]


def test_a_traced_tensor_that_is_left_in_a_list_cannot_be_used():
    kept = []

    @ty.compile
    def function(x):
        kept.append(x * 2)
        return ty.concat(kept)

    assert function(ty.ones(1)).tolist() == [2]
    for use in (kept[0].tolist, lambda: kept[0] + 1, lambda: function(ty.ones(1))):
        with pytest.raises(ty.TraceError, match="has none outside"):
            use()


def test_a_rebound_tensor_of_the_same_layout_is_just_read(traces):
    w, parts, state = ty.ones(2), [ty.ones(2)], {"pair": (ty.ones(2), 3)}

    def function(x):
        return x * w + parts[0] * state["pair"][0] * state["pair"][1]

    compiled, x = ty.compile(function), ty.ones(2)
    for _ in range(5):
        assert compiled(x).tolist() == function(x).tolist()
        w, parts, state = w - 0.25, [parts[0] * 2], {"pair": (state["pair"][0] + 1, 3)}
    assert traces() == 1
    for w in (ty.arange(4.0)[::2], ty.arange(4.0)[1::2], ty.ones(1), parts[0], ty.arange(2)):  # noqa: B007
        assert compiled(x).tolist() == function(x).tolist()


def test_rebinding_that_changes_who_aliases_whom_is_seen():
    holder = Holder(a=ty.zeros(1), b=ty.zeros(1))

    @ty.compile
    def function():
        holder.a += 1
        return holder.b * 1

    assert function().item() == 0
    holder.a = holder.b = ty.zeros(1)
    assert function().item() == 1
    old, holder.a, holder.b = holder.a, ty.zeros(1), ty.zeros(1)
    assert (function().item(), holder.a.item(), old.item()) == (0, 1, 1)


def test_a_tensor_that_a_cache_remembers_is_not_taken_for_its_successor():
    w = ty.ones(())
    first = functools.cache(lambda: w)
    compiled = ty.compile(lambda: first() + w * 10)
    assert compiled().item() == 11
    w = ty.asarray(2.0)
    assert compiled().item() == 21


@pytest.mark.parametrize("kind", [Holder, Tree])
def test_captured_numbers_that_vary_become_run_time_values(kind, traces):
    holder, rates, shift = kind(rate=1.0, offset=0, w=ty.arange(9.0)), [1.0], 0.0

    def function():
        part = holder.w[holder.offset : holder.offset + 2] * holder.rate * rates[0]
        return part + shift if shift < 6 else part

    compiled = ty.compile(function)
    for k in range(8):
        holder.rate, holder.offset, holder.w = k / 2, k, holder.w + 1
        rates[0], shift = k + 0.5, k * 1.0
        assert compiled().tolist() == function().tolist()
        assert (type(holder.rate), type(holder.offset), type(rates[0])) == (float, int, float)
    assert traces() == 3
    holder.rate = 2
    assert compiled().tolist() == function().tolist()


def test_counting_traces_does_not_make_one_trace_the_end_of_another(traces):
    calls, log, cell, tree = 0, [], [0], Tree(calls=0)

    @ty.compile
    def function(x, flag):
        nonlocal calls
        calls += 1
        cell[0] += 1
        tree.calls += 1
        log.append(flag)
        return x + 1

    for k in range(8):
        function(ty.ones(1), k % 2 == 0)
    assert (traces(), calls, cell, tree.calls, log) == (2, 2, [2], 2, [True, False])


def test_state_that_advances_inside_a_list_or_dict_is_never_stale():
    counter, queue, table = [0], [3.0, 2.0, 1.0], {0: 0}

    def counting():
        made = ty.ones(()) * counter[0]
        counter[0] += 1
        return made

    def keyed():
        table[0] += 1
        return ty.ones(()) * table[0]

    for function, expected in [
        (counting, [0, 1, 2]),
        (keyed, [1, 2, 3]),
        (lambda: ty.ones(()) * queue.pop(), [1, 2, 3]),
    ]:
        compiled = ty.compile(function)
        assert [compiled().item() for _ in range(3)] == expected


def test_replacing_a_lists_item_by_a_traced_tensor_is_refused_and_undone():
    state = [ty.ones(1)]

    @ty.compile
    def function(x):
        state[0] = state[0] + x

    with pytest.raises(ty.TraceError, match=r"sets 'state\[0\]'"):
        function(ty.ones(1))
    assert state[0].tolist() == [1]


def test_axis_names_pass_through_and_are_rechecked():
    held = ty.Tensor([[1.0, 2.0]], axis_names=("a", "b"))
    compiled = ty.compile(lambda x: (x * 2, ty.sum(held, axis="a")))
    for names in (("a", "b"), ("b", "a")):
        held.axis_names = names
        doubled, total = compiled(ty.Tensor([1.0], axis_names=names[:1]))
        assert (doubled.axis_names, total.shape) == (names[:1], (2 - names.index("a"),))


def test_swapping_two_captured_tensors_is_repeated():
    front, back = ty.zeros(()), ty.zeros(())

    @ty.compile
    def function(x):
        nonlocal front, back
        front[...] += x
        front, back = back, front

    for value in (1.0, 10.0, 100.0, 1000.0):
        function(value)
    assert (front.item(), back.item()) == (101, 1010)


class Gain(nn.Module):
    def __init__(self):
        self.weight, self.is_on, self.shift = ty.ones(1), True, 0.5

    def forward(self, x):
        return (x * self.weight if self.is_on else x) + self.shift + getattr(self, "extra", 0)


@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "weight", ty.full(1, 3.0)),
        lambda layer: vars(layer).update(shift=2.0),
        lambda layer: setattr(layer, "extra", 7),
        lambda layer: setattr(layer.weight, "axis_names", ("gain",)),
        lambda layer: (layer.weight.__imul__(2), setattr(layer, "is_on", False)),
    ],
)
def test_a_large_model_that_is_checked_natively_is_seen_to_change(place, change):
    layers = [Gain() for _ in range(snapshot.NATIVE_MODULES)]
    model, x = nn.Sequential(*layers), ty.ones(1)
    compiled = ty.compile(lambda model, x: model(x))
    for _ in range(snapshot.READS_BEFORE_NATIVE + 3):
        compiled(model, x)
    (entry,) = compiled._entries.values()
    assert entry.traces[0].snapshot._modules_hold()
    change(layers[place])
    found, expected = compiled(model, x), model(x)
    assert (found.tolist(), found.axis_names) == (expected.tolist(), expected.axis_names)


def test_a_captured_tensor_that_out_resizes_is_seen():
    x, captured = ty.ones(2), ty.zeros(0)
    function = ty.compile(lambda x: x + captured.sum())
    assert [function(x).tolist() for _ in range(3)] == [[1, 1]] * 3
    ty.add(x, 1, out=captured)
    assert function(x).tolist() == [5, 5]
