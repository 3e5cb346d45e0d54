import copy
from collections import namedtuple

import numpy as np
import pytest

import tarry as ty
from tarry import nn

Pair = namedtuple("Pair", "left right")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = ty.asarray([1.0, 2.0])
        self.blocks = [nn.RMSNorm(2), {"inner": Pair(ty.asarray([3.0]), (ty.asarray([4.0]),))}]
        self.tied = self.scale
        self._table = ty.asarray([5.0])
        self.blocks[0].parent = self

    def forward(self, x):
        return x * self.scale


NAMES = ["scale", "blocks.0.weight", "blocks.1.inner.0", "blocks.1.inner.1.0"]


def values(module):
    return [parameter.tolist() for _, parameter in module.named_parameters()]


def new_state():
    return dict(zip(NAMES, map(np.float32, ([6, 7], [8, 9], [10], [11]))))


def test_parameters_come_in_order_and_tied_ones_once():
    module = Nested()
    assert [name for name, _ in module.named_parameters()] == NAMES
    assert next(module.named_parameters())[1] is module.scale
    assert list(module.state_dict()) == [*NAMES, "tied"]


def test_a_state_dict_is_a_snapshot_that_costs_nothing():
    module = Nested()
    ty.eval([parameter for _, parameter in module.named_parameters()])
    before = ty.metrics()
    state = module.state_dict()
    assert (ty.metrics() - before).bytes_allocated == 0
    module.scale += 1
    state["blocks.0.weight"][0] = 9
    assert state["scale"].tolist() == [1, 2]
    assert values(module)[:2] == [[2, 3], [1, 1]]


def test_loading_writes_in_place_and_does_not_alias_its_source():
    module = Nested()
    scale, view = module.scale, module.scale[1:]
    state = {name: ty.asarray(value, dtype=ty.float64) for name, value in new_state().items()}
    assert module.load_state_dict(state) == ([], [])
    state["scale"] += 1
    assert module.scale is scale and scale.dtype == ty.float32 and view.tolist() == [7]
    assert values(module) == [[6, 7], [8, 9], [10], [11]]


def test_loading_can_swap_parameters():
    module = nn.LayerNorm(1)
    module.load_state_dict({"weight": module.bias, "bias": module.weight})
    assert values(module) == [[0], [1]]


def test_assigning_replaces_parameters_and_keeps_ties():
    module = Nested()
    old = module.scale
    module.load_state_dict(new_state() | {"scale": np.float64([6, 7])}, assign=True)
    assert values(module) == [[6, 7], [8, 9], [10], [11]]
    assert module.tied is module.scale and module.scale.dtype == ty.float64
    assert old.tolist() == [1, 2] and type(module.blocks[1]["inner"]) is Pair


def test_one_error_lists_every_problem_and_nothing_is_written():
    module, state = Nested(), new_state()
    state["extra"] = state.pop("blocks.0.weight")
    state["blocks.1.inner.0"] = np.zeros((1, 1), np.float32)
    state["blocks.1.inner.1.0"] = np.zeros(1, np.int8)
    with pytest.raises(ty.ModelError) as caught:
        module.load_state_dict(state)
    assert caught.value.message.splitlines() == [
        "the weights do not fit this Nested",
        "  misshapen: 'blocks.1.inner.0' has shape (1, 1) but should have (1,)",
        "  mistyped: 'blocks.1.inner.1.0' is int8 but should be float32",
        "  missing: 'blocks.0.weight'",
        "  unexpected: 'extra'",
    ]
    assert values(module) == values(Nested())


def test_lenient_loading_reports_names_but_still_refuses_shapes():
    module = Nested()
    report = module.load_state_dict({"tied": [6.0, 7.0], "extra": [1.0]}, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (NAMES[1:], ["extra"])
    assert module.scale.tolist() == [6, 7]
    with pytest.raises(ty.ModelError, match="misshapen"):
        module.load_state_dict({"scale": [1.0]}, strict=False)


def test_modes_reach_every_module():
    module = Nested()
    assert module.training
    assert module.eval() is module and not module.blocks[0].training
    assert module.train().blocks[0].training
    module.freeze().blocks[0].__dict__.pop("parent")
    module.blocks[0].unfreeze()
    assert [name for name, _ in module.named_parameters(frozen=False)] == ["blocks.0.weight"]
    assert len(list(module.named_parameters())) == 4


def test_a_compiled_module_sees_loaded_and_replaced_weights():
    module = nn.Sequential(nn.Linear(1, 1, bias=False))
    fast, x = ty.compile(module), ty.asarray([2.0])
    assert fast(x).tolist() == [2 * module[0].weight.item()]
    module.load_state_dict({"0.weight": [[3.0]]})
    assert fast(x).tolist() == [6]
    module.load_state_dict({"0.weight": [[4.0]]}, assign=True)
    assert fast(x).tolist() == [8]


def test_a_deep_copy_is_independent():
    module = Nested()
    clone = copy.deepcopy(module)
    clone.scale += 1
    assert (clone.tied.tolist(), module.scale.tolist()) == ([2, 3], [1, 2])


def test_repr_shows_the_tree():
    assert repr(nn.Sequential(nn.Linear(2, 3, bias=False))) == (
        "Sequential(\n  0: Linear\n    weight: float32[3, 2]\n)"
    )


def test_buffers_are_saved_and_loaded_but_never_trained():
    model = nn.Sequential(nn.RMSNorm(2), nn.RMSNorm(2).freeze())
    model[0].register_buffer("seen", ty.zeros(2))
    model[0].seen = ty.ones(2)
    assert list(model.state_dict()) == ["0.weight", "0.seen", "1.weight"]
    assert [name for name, _ in model.named_buffers()] == ["0.seen"]
    gradients = ty.grad(lambda model: ty.sum(model(model[0].seen)))(model.unfreeze())
    assert list(gradients) == ["0.weight", "1.weight"]
    with pytest.raises(ty.ModelError, match=r"missing: '0\.seen'"):
        model.load_state_dict(dict(model.named_parameters()))


def test_a_buffer_is_saved_and_loaded_even_if_its_name_starts_with_an_underscore():
    layer = nn.Identity()
    layer.register_buffer("_mean", ty.zeros(2))
    layer.load_state_dict({"_mean": ty.ones(2)})
    assert {name: x.tolist() for name, x in layer.state_dict().items()} == {"_mean": [1, 1]}
    assert not list(layer.parameters())
    with pytest.raises(ty.ArgumentError, match="every module uses"):
        layer.register_buffer("training", ty.zeros(2))


def test_a_compiled_layer_is_still_part_of_its_model():
    model = nn.Sequential(ty.compile(nn.Sequential(nn.RMSNorm(1, eps=0.0), nn.Dropout(1.0))))
    x = ty.ones(1)
    assert (model(x).item(), model.eval()(x).item()) == (0, 1)
    model.load_state_dict({"0.0.weight": x * 3}, assign=True)
    assert model(x).item() == 3
    assert ty.grad(lambda m: ty.sum(m(x)))(model)["0.0.weight"].item() == 1
