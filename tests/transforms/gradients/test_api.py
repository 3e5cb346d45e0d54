"""What is differentiated by what, and everything that could lose a gradient on the way."""

import dataclasses
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tarry as ty
from tarry import nn
from tarry.frontend import storage
from tarry.ir.tape import tapes
from tests.support.finite_differences import check_gradient

X = np.array([0.5, -1.0, 2.0])


def vector():
    return ty.asarray(X)


def assert_close(found, expected):
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-12, atol=1e-14)


@pytest.fixture(params=["lazy", "compiled", "eager"])
def mode(request):
    """A transform to apply to a gradient function."""
    with ty.options(eager=request.param == "eager"):
        yield ty.compile if request.param == "compiled" else lambda function: function
    assert not tapes


def test_a_write_reaches_neither_an_earlier_stop_nor_the_other_way(mode):
    def scaled(w):
        h = 3 * w
        d = ty.stop_gradient(h)
        h *= 5
        return h, d

    (value, stopped), gradient = mode(ty.value_and_grad(scaled, has_aux=True))(ty.asarray(2.0))
    assert (value.item(), stopped.item(), gradient.item()) == (30, 6, 15)
    assert mode(ty.grad(lambda x: ty.sum(x[0::3])))(ty.ones(3)).tolist() == [1, 0, 0]


def through_views(x):
    y = x * 1
    y[1:] += y[:-1]
    y.T[0] *= x[:, 1]
    y[::-2, 1] = ty.sin(y[0, :2])
    ty.diagonal(y)[...] = y[2] ** 2
    y.reshape(-1)[4:6] = 3.0
    y[0, 0], y[1, 1] = y[1, 1], y[0, 0]
    return y


def through_indices(x):
    y = ty.exp(x)
    y[ty.asarray([0, 2, 0])] = x * x
    y.T[ty.asarray([1, 1]), 1:] += x[:2, :2]
    y[y > 1.5] = 0.0
    ty.multiply(y, y[ty.asarray([[2], [2], [0]]), ty.arange(3)], out=y)
    return y


def through_overlapping_slices(x):
    return x[1:] * x[:-1], x[:, ::2] ** 2, x[0] * x[2], x.reshape(-1)[:4] * x.reshape(-1)[5:]


@pytest.mark.parametrize("function", [through_views, through_indices, through_overlapping_slices])
def test_views_and_writes(function, mode):
    assert check_gradient(function, np.random.default_rng(0).normal(size=(3, 3)), transform=mode)


def test_argnums_aux_and_keywords():
    def function(a, b, *, scale):
        return ty.sum(a * b) * scale, {"seen": a + 1}

    (by_b, by_a), aux = ty.grad(function, (-1, 0), has_aux=True)(vector(), X * 3, scale=2)
    assert (by_a.tolist(), by_b.tolist()) == ((X * 6).tolist(), (X * 2).tolist())
    assert aux["seen"].tolist() == (X + 1).tolist()


@dataclasses.dataclass
class Pair:
    left: ty.Tensor
    name: str


def test_a_gradient_has_the_form_dtype_layout_and_names_of_its_argument(mode):
    def function(nested):
        return ty.sum(nested["pair"].left * 2) + ty.sum(nested["list"][0].astype(ty.float32))

    left = ty.Tensor(np.ones((2, 3), np.float32), axis_names=("a", "b")).T
    given = {"pair": Pair(left, "p"), "list": [ty.ones(2, dtype=ty.bfloat16), None, ty.ones(1)]}
    found = mode(ty.grad(function))(given)
    gradient = found["pair"].left
    assert (gradient.tolist(), gradient.axis_names) == ([[2, 2]] * 3, ("b", "a"))
    assert gradient.is_contiguous("F") and found["pair"].name is None
    half, nothing, unused = found["list"]
    assert (half.dtype, half.tolist(), nothing, unused.tolist()) == (ty.bfloat16, [1, 1], None, [0])


def test_a_narrow_float_is_rounded_once():
    def often(x):
        return sum(x.astype(ty.float32) for _ in range(512))

    assert ty.grad(often)(ty.ones((), dtype=ty.bfloat16)).item() == 512
    narrowed = ty.ones(()).stored_as(ty.bfloat16)
    assert ty.grad(lambda x: x * 257.0)(narrowed).item() == 257


@pytest.mark.parametrize("is_evaluated", [False, True])
def test_each_way_to_one_tensor_is_its_own_variable(is_evaluated, mode):
    x = vector() * 1
    x = x.eval() if is_evaluated else x
    first, second = mode(ty.grad(lambda a, b: ty.sum(a * b * b), (0, 1)))(x, x)
    assert_close(first, X * X)
    assert_close(second, 2 * X * X)
    assert_close(mode(ty.grad(lambda a, b: ty.sum(a * b)))(x, x), X)
    assert_close(mode(ty.grad(lambda a: ty.sum(a * x)))(x), X)
    assert_close(mode(ty.grad(lambda a: ty.sum(a * a)))(ty.broadcast_to(x, (2, 3))), [2 * X] * 2)
    assert_close(mode(ty.grad(lambda a: ty.sum(a * x[1:])))(x[:2]), X[1:])


def test_a_function_that_ignores_its_argument_is_warned_of(recwarn):
    layer = nn.Linear(1, 1)
    with pytest.warns(UserWarning, match="gradient is zero") as caught:
        ty.grad(lambda weights: ty.sum(layer(ty.ones(1))))(dict(layer.named_parameters()))
    assert caught[0].filename == __file__
    for flat in (ty.stop_gradient, ty.floor, ty.grad(lambda x: x * 2), lambda x: (x > 0) * 1.0):
        assert ty.grad(flat)(1.0).item() == 0
    assert not recwarn


def test_a_write_to_an_argument_is_seen_by_the_caller(mode):
    def doubling(x):
        x *= 2
        return ty.sum(x * x)

    whole = vector()
    assert_close(mode(ty.grad(doubling))(whole[1:]), 8 * X[1:])
    assert_close(whole, X * [1, 2, 2])


def test_a_write_that_an_alias_would_miss_is_refused():
    x = vector()

    def to_the_argument(a):
        a *= 2
        return ty.sum(a * x)

    def to_the_other(a, b):
        b[0] = 1
        return ty.sum(a)

    for call in (lambda: ty.grad(to_the_argument)(x), lambda: ty.grad(to_the_other)(x, x[:1])):
        with pytest.raises(ty.TraceError, match="reaches its memory in another way"):
            call()
    assert ty.grad(to_the_other)(x[1:], x[:1]).tolist() == [1, 1]


def test_nested_gradients_keep_their_perturbations_apart(mode):
    def outer(x):
        return x * ty.grad(lambda y: x + y)(x)

    def with_product(x):
        return x * ty.grad(lambda y: (x * y * y).eval())(x)

    def stopped_inside(x):
        return ty.grad(lambda y: ty.stop_gradient(x * y) * y * x)(x)

    three = ty.asarray(3.0).eval()
    assert mode(ty.grad(outer))(three).item() == 1
    assert mode(ty.grad(with_product))(three).item() == 54
    assert mode(ty.grad(stopped_inside))(three).item() == 9


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


INTERRUPTIONS = {
    "print": repr,
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "one element": lambda x: float(x[1]),
    "a later value": lambda x: bool(ty.sum(ty.exp(x)) > 0),
    "a stopped value": lambda x: np.asarray(ty.stop_gradient(x) * 2),
    "sync": lambda x: ty.sync(),
    "a shape": lambda x: x[x > 0].shape,
    "another thread": lambda x: in_a_thread(x.eval),
    "another device": lambda x: x.to_device("cpu"),
    "a compiled function": lambda x: ty.compile(lambda y: y + 1)(x).eval(),
}


@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_evaluating_in_the_middle_loses_nothing(name):
    def function(x, interrupt=INTERRUPTIONS[name]):
        interrupt(x)
        y = ty.softmax(ty.sin(x) * x[0])
        interrupt(y)
        y[0] *= y[2]
        interrupt(y)
        return ty.relu(y - 0.1) * y[1]

    assert check_gradient(function, X)


def test_overwriting_what_the_backward_pass_needs_loses_nothing():
    factor, memory = vector().eval(), X.copy()
    shared = ty.asarray(memory, copy=False)

    def function(x):
        y = (x * factor * shared).eval()
        factor[...] += 1
        factor.eval()
        memory[...] = 0
        return ty.sum(y)

    assert_close(ty.grad(function)(ty.ones(3, dtype=ty.float64)), X * X)


def test_a_constant_that_only_the_tape_holds_is_not_given_up():
    assert_close(ty.grad(lambda x: ty.sum((x * ty.asarray(X)).eval()))(vector()), X)
    y, pull = ty.vjp(lambda x: x * ty.asarray(X), vector())
    y.eval()
    assert_close(pull(ty.ones_like(y))[0], X)


def test_an_argument_in_shared_memory():
    memory = X.copy()
    gradient = ty.grad(lambda x: ty.sum(x[1:] ** 2) + x[0])(ty.asarray(memory, copy=False))
    memory[...] = 0
    assert_close(gradient, [1, -2, 4])


def test_shapes_that_depend_on_values(mode):
    gradient = mode(ty.grad(lambda x: ty.sum(x[x > 0] ** 2) + ty.sum(ty.unique_values(x))))
    assert_close(gradient(vector()), [2, 1, 5])
    assert_close(gradient(-vector()), [1, 3, 1])


def test_another_thread_may_do_part_of_the_work():
    def function(x):
        return ty.sum(in_a_thread(lambda: (ty.relu(x) * ty.stop_gradient(x)).eval()))

    assert_close(ty.grad(function)(vector()), np.maximum(X, 0))


def test_a_long_loop_is_flushed_both_ways(monkeypatch):
    monkeypatch.setattr(storage, "MAX_DEPTH", 50)

    def power(x, rate):
        for _ in range(1000):
            x = x * rate
        return x

    before = ty.metrics()
    by_x, by_rate = ty.grad(power, (0, 1))(np.float64(2), np.float64(1.001))
    assert by_x._storage.node.depth < 100
    assert_close(by_x, 1.001**1000)
    assert_close(by_rate, 2000 * 1.001**999)
    used = ty.metrics() - before
    assert used.programs_run > 30 and used.programs_built < 10


def exported(x):
    np.from_dlpack(x)


def written_to_shared_memory(x):
    ty.asarray(np.zeros(3), copy=False)[...] = x


@pytest.mark.parametrize(
    "escape",
    [
        np.asarray,
        np.linalg.norm,
        np.cbrt,
        exported,
        written_to_shared_memory,
        lambda x: ty.arange(x[0], 5.0),
        lambda x: in_a_thread(lambda: ty.compile(lambda y: y + 1)(x)),
    ],
)
def test_a_value_does_not_leave_unnoticed(escape):
    def function(x, stop):
        escape(stop(x * 2))
        return ty.sum(x)

    with pytest.raises(ty.TraceError, match=r"being differentiated.*ty\.stop_gradient"):
        ty.grad(function)(vector(), lambda x: x)
    assert not tapes
    assert ty.grad(function)(vector(), ty.stop_gradient).tolist() == [1, 1, 1]


def test_a_compiled_function_is_differentiated_however_it_was_called_before(tmp_path):
    def function(x):
        return ty.sum(x * ty.stop_gradient(x))

    declared = ty.compile(function, args=[ty.InputInfo((3,), ty.float64)])
    for compiled in (ty.compile(function), declared):
        for _ in range(3):
            compiled(vector().eval())
        assert_close(ty.grad(compiled)(vector().eval()), X)
        assert_close(ty.compile(ty.grad(compiled))(vector()), X)
    declared.save(tmp_path / "f.safetensors")
    with pytest.raises(ty.TraceError, match="already compiled"):
        ty.grad(ty.Executable.load(tmp_path / "f.safetensors"))(vector())


def test_a_gradient_can_be_saved_as_an_executable(tmp_path):
    rows = ty.InputInfo((ty.Dim("rows"), 3), ty.float64)
    gradient = ty.grad(lambda x: ty.sum(ty.relu(x[1:]) * ty.logsumexp(x, axis=0)))
    ty.compile(gradient, args=[rows]).save(tmp_path / "gradient.safetensors")
    loaded = ty.Executable.load(tmp_path / "gradient.safetensors")
    for count in (0, 1, 4):
        x = ty.asarray(np.random.default_rng(0).normal(size=(count, 3)))
        assert_close(loaded(x), gradient(x).numpy())


def test_symbolic_sizes_need_no_further_trace(traces):
    def function(w, x, start):
        first, second = ty.split(ty.tanh(x @ w), 2, axis=-1)
        y = ty.concat([first, second[1:]], axis=0)
        y[start] *= 2
        return ty.mean(y[start:]) + ty.sum(ty.prod(y, axis=0) + ty.max(y, axis=0) * ty.std(x))

    gradient, rng = ty.grad(function, (0, 1)), np.random.default_rng(0)
    compiled, w = ty.compile(gradient), ty.asarray(rng.normal(size=(3, 4)))
    for rows, start in [(4, 1), (5, 2), (9, 3), (3, 1), (7, 4)]:
        x = ty.asarray(rng.normal(size=(rows, 2, 3)))
        for found, expected in zip(compiled(w, x, start), gradient(w, x, start), strict=True):
            assert_close(found, expected.numpy())
    assert traces() == 2


def test_a_compiled_gradient_rechecks_what_the_function_reads():
    settings = {"scale": 2}
    gradient = ty.compile(ty.grad(lambda x: ty.sum(x) * settings["scale"]))
    assert gradient(vector()).tolist() == [2] * 3
    settings["scale"] = 5
    assert gradient(vector()).tolist() == [5] * 3


def test_a_late_error_reaches_the_gradient():
    index = ty.asarray([1]) + 5
    gradient = ty.grad(lambda x: ty.sum(x[index]))(vector())
    with pytest.raises(IndexError, match="index 6"):
        gradient.tolist()


def test_value_and_gradient_are_one_program_and_leave_nothing_behind():
    hidden = []

    def function(x):
        y = ty.relu(ty.exp(x) @ x)
        hidden.append(weakref.ref(y._storage))
        return y * y

    gc.disable()
    try:
        value, gradient = ty.value_and_grad(function)(vector())
        assert hidden[0]() is None
    finally:
        gc.enable()
    before = ty.metrics()
    value.item(), gradient.tolist()
    assert (ty.metrics() - before).programs_run == 1


def test_vjp_may_be_pulled_often_and_late(mode):
    def rows(x):
        (y, parts), pull = ty.vjp(lambda a, b: (a * b, {"sum": ty.sum(a), "n": 3}), x, x + 1)
        ty.eval(y, parts)
        y += 1
        return pull((x, {"sum": None, "n": None})), pull((None, {"sum": 2.0, "n": None}))

    (by_a, by_b), (again, nothing) = mode(rows)(vector())
    assert_close(by_a, X * (X + 1))
    assert_close(by_b, X * X)
    assert (again.tolist(), nothing.tolist()) == ([2] * 3, [0] * 3)


def test_a_pull_back_is_differentiable_by_its_cotangent():
    _, pull = ty.vjp(ty.sin, vector())
    assert_close(ty.grad(lambda g: ty.sum(pull(g)[0]))(vector()), np.cos(X))


class Tied(nn.Module):
    def __init__(self):
        self.first, self.second, self.frozen = (nn.Linear(2, 2) for _ in range(3))
        self.second.weight = self.first.weight
        self.second.bias = self.first.bias.copy()
        self.turned = self.first.weight.T
        self.codes = ty.arange(2)
        self.frozen.freeze()
        self.last = lambda x: x @ self.turned

    def forward(self, x):
        return ty.sum(self.last(self.frozen(self.second(ty.tanh(self.first(x))))))


def test_a_modules_gradient_names_what_can_be_trained_once(mode):
    model, x = Tied(), ty.asarray([[1.0, -2.0]])
    found = mode(ty.grad(lambda m: m(x)))(model)
    assert list(found) == ["first.weight", "first.bias", "second.bias"]

    def written_out(weight, first, second):
        return ty.sum(model.frozen(ty.tanh(x @ weight.T + first) @ weight.T + second) @ weight.T)

    bias = model.first.bias
    expected = ty.grad(written_out, (0, 1, 2))(model.first.weight, bias, bias)
    for each, wanted in zip(found.values(), expected, strict=True):
        np.testing.assert_allclose(each.numpy(), wanted.numpy(), rtol=1e-6)


def test_a_parameter_counts_however_it_is_reached_and_a_snapshot_does_not(mode):
    layer = nn.Linear(2, 1, bias=False)
    ty.eval(layer)
    teacher = layer.state_dict()["weight"]
    found = mode(ty.grad(lambda m: ty.sum(m.weight * 2 + layer.weight + teacher * 100)))(layer)
    assert found["weight"].tolist() == [[3, 3]]


def test_freezing_between_compiled_calls_is_noticed():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    gradient = ty.compile(lambda x: ty.grad(lambda m: ty.sum(m(x)))(model))
    assert len(gradient(ty.ones(2))) == 4
    model[0].freeze()
    assert list(gradient(ty.ones(2))) == ["1.weight", "1.bias"]


def test_running_statistics_move_once_and_have_no_gradient(mode):
    layer, x = nn.BatchNorm1d(1, momentum=0.5), ty.asarray([[1.0], [3.0]])
    assert list(mode(ty.grad(lambda m: ty.sum(m(x) ** 3)))(layer)) == ["weight", "bias"]
    assert layer.running_mean.tolist() == [1]


def test_threads_may_differentiate_one_module_at_once():
    layer, meeting = nn.Linear(1, 1, bias=False), threading.Barrier(2, timeout=30)
    ty.eval(layer)

    def loss(model, scale):
        before = ty.sum(model.weight).eval()
        meeting.wait()
        after = ty.sum(model.weight).eval()
        meeting.wait()
        return (before + after) * scale

    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda scale: ty.grad(loss)(layer, scale)["weight"].item(), [1, 10])
        assert list(found) == [2, 20]


def test_another_thread_may_use_a_module_for_itself_or_for_the_gradient():
    layer, x = nn.Linear(1, 1, bias=False), ty.ones(1)
    compiled = ty.compile(layer)
    expected = compiled(x).tolist()

    def loss(model):
        assert in_a_thread(lambda: np.asarray(compiled(x)).tolist()) == expected
        return ty.sum(in_a_thread(lambda: compiled(x * 3)))

    assert ty.grad(loss)(layer)["weight"].item() == 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=pytest.mark.peers)])
def test_a_gradient_comes_back_from_another_device(device):
    def function(x):
        return ty.sum((ty.sin(x).to_device(device) ** 2).to_device(x.device) * x)

    found = ty.grad(function)(vector())
    assert found.device == vector().device
    assert_close(found, np.sin(2 * X) * X + np.sin(X) ** 2)


def test_parameters_that_are_parts_of_one_tensor():
    module, whole = nn.Module(), ty.ones(4)
    module.a, module.b = whole[:2], whole[2:]
    found = ty.grad(lambda m: ty.sum(m.a + m.b * 2))(module)
    assert (found["a"].tolist(), found["b"].tolist()) == ([1, 1], [2, 2])
    module.b = whole[1:3]
    with pytest.raises(ty.ArgumentError, match="'a' and 'b' overlap"):
        ty.grad(lambda m: ty.sum(m.a))(module)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ty.grad(x), TypeError, "takes a function"),
        (lambda x: ty.grad(ty.sin)(x), ValueError, "take its sum or mean"),
        (lambda x: ty.grad(lambda a: float(a[0]))(x), TypeError, "keep it a tensor"),
        (lambda x: ty.grad(lambda a: (a[0], a))(x), TypeError, "has_aux=True"),
        (lambda x: ty.grad(lambda a: a[0] * 1j)(x), TypeError, "ty.real or ty.abs"),
        (lambda x: ty.grad(ty.argmax)(x), TypeError, r"returns int64\[\]"),
        (lambda x: ty.grad(ty.sum, has_aux=True)(x), TypeError, "must return a pair"),
        (lambda x: ty.grad(ty.sum)(ty.arange(2)), TypeError, "convert it to a float"),
        (lambda x: ty.grad(ty.sum)(2), TypeError, "nothing to differentiate by in this int"),
        (lambda x: ty.grad(ty.sum)(nn.Linear(1, 1).freeze()), TypeError, "not frozen"),
        (lambda x: ty.grad(ty.sum, 1)(x), ValueError, "the call has 1 by position"),
        (lambda x: ty.grad(ty.sum, (0, -1))(x), ValueError, "twice"),
        (lambda x: ty.grad(ty.sum, 0.5), TypeError, "argnums"),
        (lambda x: ty.vjp(ty.argmax, x), TypeError, "needs a tensor of floats"),
        (lambda x: ty.vjp(ty.sin, x)[1](x[:2]), ValueError, r"the shape \(3,\)"),
        (lambda x: ty.vjp(ty.sin, x)[1]((x,)), ValueError, "nested as"),
        (lambda x: ty.compile(ty.vjp(ty.sin, x)[1])(x), ValueError, "on the same side"),
    ],
)
def test_mistakes_raise_at_the_call(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(vector())
    assert caught.value.source.file == __file__
    assert not tapes
