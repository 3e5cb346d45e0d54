from pathlib import Path

import numpy as np
import pytest

import tarry as ty
from tarry import nn, optim

SAMPLE = Path(__file__).with_name("adamw-v1.safetensors")
GRADIENTS = np.random.default_rng(0).normal(size=(4, 3))


@pytest.fixture(autouse=True)
def _on_the_reference_device():
    with ty.options(device="reference"):
        yield


def stepped(make, gradients=GRADIENTS):
    weights = {"w": ty.ones(3, dtype=ty.float64)}
    optimizer = make(weights)
    for gradient in gradients:
        optimizer.step({"w": ty.asarray(gradient)})
    return weights["w"].numpy()


def adamw(gradients, lr, betas=(0.9, 0.999), eps=1e-8, decay=0.01):
    """As Loshchilov and Hutter state it."""
    x, m, v = np.ones(3), 0, 0
    for t, g in enumerate(gradients, 1):
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
        x -= lr * (m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps) + decay * x)
    return x


@pytest.mark.parametrize("betas", [(0.8, 0.9), (0.0, 0.0)])
def test_adamw(betas):
    found = stepped(lambda w: optim.AdamW(w, 0.1, betas, 0.01, 0.2))
    np.testing.assert_allclose(found, adamw(GRADIENTS, 0.1, betas, 0.01, 0.2), rtol=1e-13)


@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.9, False), (0.9, True)])
def test_sgd(momentum, nesterov):
    x, velocity = np.ones(3), 0
    for g in GRADIENTS:
        g = g + 0.2 * x
        velocity = momentum * velocity + g
        x -= 0.1 * (g + momentum * velocity if nesterov else velocity)
    found = stepped(lambda w: optim.SGD(w, 0.1, momentum, weight_decay=0.2, nesterov=nesterov))
    np.testing.assert_allclose(found, x, rtol=1e-13)


@pytest.mark.parametrize("transform", [lambda f: f, ty.compile])
def test_groups_keep_their_settings_their_share_of_the_rate_and_their_own_counts(transform):
    a, b, c = (ty.ones(3, dtype=ty.float64) for _ in range(3))
    groups = [{"params": {"a": a, "b": b}}, {"params": [("c", c)], "lr": 3.0, "weight_decay": 0}]
    optimizer = optim.AdamW(groups, lr=1.0)
    optimizer.lr = 0.1
    step = transform(optimizer.step)
    for number, gradient in enumerate(GRADIENTS):
        step({name: ty.asarray(gradient) for name in ("abc" if number > 1 else "ac")})
    np.testing.assert_allclose(a.numpy(), adamw(GRADIENTS, 0.1), rtol=1e-13)
    np.testing.assert_allclose(b.numpy(), adamw(GRADIENTS[2:], 0.1), rtol=1e-13)
    np.testing.assert_allclose(c.numpy(), adamw(GRADIENTS, 0.3, decay=0), rtol=1e-13)


def test_nested_containers_views_and_halves():
    whole, half = ty.zeros((2, 2)), ty.zeros(2, dtype=ty.bfloat16)
    weights = [{"row": whole.T[0], "n": 3}, (half,)]
    optimizer = optim.SGD(weights, lr=1.0, momentum=0.5)
    optimizer.step(ty.grad(lambda w: ty.sum(w[0]["row"] + w[1][0].astype(ty.float32) * 2))(weights))
    assert (whole.tolist(), half.tolist()) == ([[-1, 0], [-1, 0]], [-2, -2])
    assert optimizer.state_dict()["groups"][0]["state"]["1.0"]["velocity"].dtype == ty.float32


@pytest.mark.parametrize("transform", [lambda f: f, ty.compile])
def test_a_parameter_that_has_been_replaced_is_the_one_that_moves(transform):
    model = nn.Linear(1, 1, bias=False)
    optimizer = optim.SGD(model, lr=1.0)
    step = transform(lambda x: optimizer.step(ty.grad(lambda m: ty.sum(m(x)))(model)))
    step(ty.ones(1))
    model.load_state_dict({"weight": ty.full((1, 1), 5.0)}, assign=True)
    step(ty.ones(1))
    assert model.weight.item() == 4


def test_clipping():
    shared = ty.asarray([3.0])
    grads = {"a": shared, "again": shared, "b": [ty.asarray([4.0], ty.bfloat16)]}
    assert optim.clip_grad_norm(grads, 10.0).item() == 5 and shared.item() == 3
    assert optim.clip_grad_norm(grads, 2.5).item() == 5
    assert (shared.item(), grads["b"][0].item()) == (pytest.approx(1.5), 2)
    zero = ty.zeros(2)
    assert (optim.clip_grad_norm(zero, 1.0).item(), zero.tolist()) == (0, [0, 0])


def training(seed, make):
    ty.random.seed(seed)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))
    optimizer = make(model)

    @ty.compile
    def step():
        x = ty.random.normal(size=(4, 3))
        loss, gradients = ty.value_and_grad(lambda m: ty.mean((m(x) - x[:, :2]) ** 2))(model)
        optimizer.step(gradients)
        optimizer.lr *= 0.9
        return loss

    return model, optimizer, step


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda m: optim.AdamW(m, 0.1, (0.5, 0.6)), optim.AdamW),
        (lambda m: optim.SGD(m, 0.1, 0.9, nesterov=True), lambda m: optim.SGD(m, momentum=0.1)),
    ],
)
def test_a_run_resumes_exactly(first, second, tmp_path):
    model, optimizer, step = training(0, first)
    for _ in range(3):
        step()
    snapshot = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    expected = [step().item() for _ in range(3)]
    ty.save(tmp_path / "run.safetensors", snapshot)

    model, optimizer, step = training(1, second)
    step()  # What it has compiled must not outlast the new settings.
    saved = ty.load(tmp_path / "run.safetensors")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert [step().item() for _ in range(3)] == expected


def test_state_saved_in_version_1_still_resumes():
    saved = ty.load(SAMPLE)  # After two of the steps, with the random state (7, 0).
    weights = {"w": saved["w"]}
    optimizer = optim.AdamW(weights)
    optimizer.load_state_dict(saved["optimizer"])
    for gradient in GRADIENTS[2:]:
        optimizer.step({"w": ty.asarray(gradient)})
    expected = adamw(GRADIENTS, 0.1, (0.8, 0.9), 0.01, 0.2)
    np.testing.assert_allclose(weights["w"].numpy(), expected, rtol=1e-13)
    assert ty.random.get_state().tolist() == [7, 0]


def in_the_group(**changes):
    return lambda state: state["groups"][0].update(changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("format"), "not the state of an optimiser"),
        (lambda state: state.update(version=2), "upgrade Tarry"),
        (lambda state: state.update(algorithm="SGD"), "of SGD, not of AdamW"),
        (lambda state: state.update(groups=[]), "1 groups"),
        (lambda state: state.update(random=ty.ones(3)), "uint64"),
        (lambda state: state.pop("lr"), "damaged"),
        (in_the_group(names=["v"]), "only one side has 'v', 'w'"),
        (in_the_group(state={"w": {}}), "has nothing"),
        (in_the_group(state={"w": 3}), "damaged"),
        (in_the_group(steps=ty.zeros(2)), r"shape \(2,\)"),
        (in_the_group(settings={"betas": [2, 2]}), "below 1"),
    ],
)
def test_state_that_does_not_fit_changes_nothing(damage, message):
    state = ty.load(SAMPLE)["optimizer"]
    damage(state)
    optimizer = optim.AdamW({"w": ty.ones(3)}, lr=0.5)
    ty.random.seed(1)
    with pytest.raises(ty.TarryError, match=message):
        optimizer.load_state_dict(state)
    assert (optimizer.lr.item(), ty.random.get_state().tolist()) == (0.5, [1, 0])


@pytest.mark.parametrize("transform", [lambda f: f, ty.compile])
def test_a_bad_label_is_heard_and_loses_nothing(transform):
    model = nn.Linear(2, 3)
    optimizer = optim.AdamW(model)

    @transform
    def step(x, labels):
        optimizer.step(ty.grad(lambda m: nn.cross_entropy(m(x), labels))(model))

    step(ty.eye(2), ty.asarray([0, 2]))
    before = model.weight.tolist()
    with pytest.raises(IndexError, match="index 3"):
        step(ty.eye(2), ty.asarray([0, 3]))
    assert model.weight.tolist() == before


def test_a_step_can_be_differentiated():
    def loss_after_a_step(lr):
        weights = {"w": ty.asarray(1.0, ty.float64)}
        optimizer = optim.SGD(weights)
        optimizer.lr = lr
        optimizer.step(ty.grad(lambda w: w["w"] ** 2)(weights))
        return weights["w"] ** 2

    assert ty.grad(loss_after_a_step)(np.float64(0.25)).item() == -2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: optim.SGD(m.parameters()), "pass the module itself"),
        (lambda m: optim.SGD(list(m.parameters())).step({"bias": m.bias}), "pass the module"),
        (lambda m: optim.SGD(m.freeze()), "no parameter to optimise"),
        (lambda m: optim.SGD({"w": np.ones(2)}), "not a Tarry tensor"),
        (lambda m: optim.SGD(m, lr=-1), "lr must be 0 or more"),
        (lambda m: optim.SGD(m, lr="0.1"), "lr is a number"),
        (lambda m: optim.SGD(m, nesterov=True), "needs a momentum"),
        (lambda m: optim.AdamW(m, betas=(0.9, 1.0)), "below 1"),
        (lambda m: optim.AdamW(m, betas=0.9), "a pair"),
        (lambda m: optim.AdamW({"z": ty.asarray(1j)}), "real parameters"),
        (lambda m: optim.AdamW([{"params": m, "momentum": 0.9}]), "no setting 'momentum'"),
        (lambda m: optim.AdamW([{"params": m}, m]), 'the key "params"'),
        (lambda m: optim.AdamW([{"params": m}, {"params": m}]), "in two groups"),
        (lambda m: optim.AdamW([{"params": m, "lr": 0.1}], lr=0), "cannot start at 0"),
        (lambda m: optim.AdamW({"a": m.bias, "b": m.bias}), "are one tensor"),
        (lambda m: optim.SGD(m).step(m), "step takes gradients"),
        (lambda m: optim.SGD(m).step({"other": m.bias}), "no parameter 'other'"),
        (lambda m: optim.SGD(m).step({"bias": ty.ones(1)}), r"has shape \(1,\), not \(2,\)"),
        (lambda m: optim.SGD(m).step({"weight": m.weight, "bias": 1.0}), "tensor of floats"),
        (lambda m: optim.SGD(m).step({"bias": ty.asarray([1, 2])}), "tensor of floats"),
        (lambda m: optim.SGD(m).step({"bias": m.bias * 1j}), "complex"),
        (lambda m: setattr(optim.SGD(m), "lr", float("nan")), "0 or more"),
        (lambda m: optim.clip_grad_norm({}, 1.0), "no gradient"),
        (lambda m: optim.clip_grad_norm(m, 1.0), "not the module"),
        (lambda m: optim.clip_grad_norm(m.parameters(), 1.0), "by name"),
        (lambda m: optim.clip_grad_norm(m.bias, -1.0), "0 or more"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ty.TarryError, match=message):
        call(nn.Linear(2, 2))


@pytest.mark.parametrize("make", [optim.AdamW, optim.SGD])
@pytest.mark.parametrize("narrowed", [ty.Tensor.astype, ty.Tensor.stored_as])
def test_steps_too_small_for_a_narrow_parameter_add_up(make, narrowed):
    wide, narrow = ty.ones(2), narrowed(ty.ones(2), ty.bfloat16)
    optimizer = make([wide, narrow], lr=1e-3)
    for number in range(30):
        optimizer.step([ty.asarray([1.0, -1.0])] * 2)
        if number == 9:
            wide[1] = narrow[1] = 0.5
        if number == 19:
            saved, optimizer = optimizer.state_dict(), make([wide, narrow])
            optimizer.load_state_dict(saved)
    assert narrow.tolist() == wide.astype(ty.bfloat16).tolist() == [0.96875, 0.51953125]


def test_state_fits_whether_or_not_its_parameters_were_narrow():
    optimizers = [optim.AdamW(ty.ones(2, dtype=dtype)) for dtype in (ty.float32, ty.float16)]
    for count, (source, target) in enumerate([optimizers, optimizers[::-1]], 1):
        source.step(ty.ones(2))
        target.load_state_dict(source.state_dict())
        assert target.state_dict()["groups"][0]["steps"].tolist() == [count]


def test_a_rate_that_was_read_stays_as_it_was():
    optimizer = optim.SGD(ty.ones(1), lr=1.0)
    full = optimizer.lr
    for share in (0.5, 0.25):
        optimizer.lr = full * share
    assert (full.item(), optimizer.lr.item()) == (1, 0.25)


def test_a_parameter_of_two_modules_is_clipped_once():
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    second.weight = first.weight
    grads = ty.grad(lambda pair: ty.sum(pair[0].weight * 3 + pair[1].weight))((first, second))
    assert optim.clip_grad_norm(grads, 2.0).item() == 4
    assert [each["weight"].item() for each in grads] == pytest.approx([2, 2])


def test_a_compiled_module_is_trained_as_the_module():
    layer = nn.Linear(1, 1, bias=False)
    layer.weight[...] = 5
    compiled = ty.compile(layer)
    optimizer = optim.SGD(compiled, lr=1.0)
    optimizer.step(ty.grad(lambda m: ty.sum(m(ty.ones(1))))(compiled))
    assert layer.weight.item() == compiled(ty.ones(1)).item() == 4
