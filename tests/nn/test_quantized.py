import copy

import ml_dtypes
import numpy as np
import pytest

import tarry as ty
from tarry import nn

FORMATS = ["int8", "int4", "float8"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def linear(weight, bias=False):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias)
    layer.weight = ty.asarray(weight)
    return layer


def decoded(layer):
    """With NumPy alone."""
    codes, scales = layer.codes.numpy().astype(np.float32), layer.scales.numpy()
    scales = scales.reshape(len(codes), -1)
    return codes * np.repeat(scales, codes.shape[1] // scales.shape[1], axis=1)


class Tied(nn.Module):
    def __init__(self):
        self.table = nn.Embedding(12, 64)
        self.blocks = [nn.Linear(64, 64)]
        self.norm = nn.RMSNorm(64)
        self.head = nn.Linear(64, 12, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.norm(self.blocks[0](self.table(ids))))


@pytest.mark.parametrize(
    ("format", "highest", "dtype"),
    [("int8", 127, np.int8), ("float8", 448, ml_dtypes.float8_e4m3fn)],
)
def test_eight_bits_round_each_row_by_its_peak(format, highest, dtype):
    weight = normal(5, 40) * np.float32([[1e-12], [1e-3], [1], [50], [1e20]])
    layer = nn.quantize(linear(weight), format)
    scales = np.abs(weight).max(1) / np.float32(highest)
    ratios = np.clip(weight / scales[:, None], -highest, highest)
    np.testing.assert_array_equal(layer.scales.numpy(), scales)
    expected = (np.rint(ratios) if format == "int8" else ratios).astype(dtype)
    assert layer.codes.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_int4_is_closer_than_plain_rounding(size):
    weight = normal(64, 96) * np.float32(size)
    layer = nn.quantize(linear(weight), "int4")
    blocks = weight.reshape(-1, 32).astype(np.float64)
    steps = np.abs(blocks).max(1, keepdims=True) / 7
    plain = np.linalg.norm(np.rint(blocks / steps) * steps - blocks)
    assert np.linalg.norm(decoded(layer) - weight.astype(np.float64)) < 0.88 * plain
    assert (layer.scales.shape, layer.scales.storage_dtype) == ((64, 3), ty.bfloat16)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("width", [1, 7, 48, 64])
def test_a_layer_multiplies_by_what_its_codes_stand_for(format, width):
    with ty.options(device="cpu" if width == 64 else "reference"):
        weight, x = normal(5, width), normal(3, width, seed=1)
        weight[2] = 0
        layer = nn.quantize(linear(weight, bias=True), format)
        assert np.linalg.norm(decoded(layer) - weight) < 0.12 * np.linalg.norm(weight)
        assert not decoded(layer)[2].any()
        np.testing.assert_array_equal(layer.weight.numpy(), decoded(layer))
        expected = x @ decoded(layer).T + layer.bias.numpy()
        np.testing.assert_allclose(layer(x).numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_still_shows(format, value):
    weight = normal(5, 64)
    weight[1, 40] = value
    outputs = nn.quantize(linear(weight), format)(ty.ones(64)).numpy()
    assert np.isfinite(outputs).tolist() == [True, False, True, True, True]


def test_a_users_module_keeps_its_ties_and_its_other_parameters():
    model, ids = Tied(), ty.asarray([3, 11, 0])
    compiled, block = ty.compile(model), model.blocks[0]
    before = compiled(ids).numpy()
    assert nn.quantize(model, "int4") is model
    assert model.head.codes is model.table.codes and model.blocks[0] is block
    assert (model.table.codes.dtype, block.codes.dtype) == (ty.int8, ty.int4)
    assert list(dict(model.named_parameters(frozen=False))) == ["norm.weight"]
    hidden = decoded(model.table)[ids.numpy()] @ decoded(block).T + block.bias.numpy()
    expected = hidden / np.sqrt((hidden**2).mean(1, keepdims=True)) @ decoded(model.head).T
    assert np.abs(before - expected).max() > 0.01
    for version in (compiled, copy.deepcopy(model)):
        np.testing.assert_allclose(version(ids).numpy(), expected, atol=1e-4)


def test_a_part_can_have_its_own_format():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 2))
    nn.quantize(model[1], "int8")
    nn.quantize(model, "int4")
    assert [layer.codes.dtype for layer in model] == [ty.int4, ty.int8]


def test_a_half_precision_layer_keeps_its_dtype():
    with ty.options(device="reference"):
        layer = nn.quantize(linear(normal(2, 8).astype(np.float16)), "int8")
        assert layer(ty.ones(8, dtype=ty.float16)).dtype == ty.float16


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("format", FORMATS)
def test_the_floats_are_never_built(format, rows):
    weight = normal(4096, 1024)
    layer = linear(weight)
    before = ty.metrics()
    with ty.options(threads=1):  # Each thread has scratch memory, whatever the weights are.
        nn.quantize(layer, format)(normal(rows, 1024)).eval()
    assert (ty.metrics() - before).bytes_allocated < weight.nbytes * 0.6


def test_a_lookup_decodes_only_its_rows():
    table = nn.quantize(nn.Embedding(4096, 64), "int8")
    before = ty.metrics()
    rows = table(ty.asarray([[5, 4095]])).numpy()
    assert (ty.metrics() - before).bytes_allocated < 4096
    np.testing.assert_array_equal(rows, decoded(table)[None, [5, 4095]])


@pytest.mark.parametrize("format", FORMATS)
def test_the_state_saves_and_loads_into_the_same_format_alone(tmp_path, format):
    with ty.options(device="reference"):
        model, ids = nn.quantize(Tied(), format), ty.asarray([1, 2])
        ty.save(tmp_path / "state.safetensors", model.state_dict())
        state = ty.load(tmp_path / "state.safetensors")
        for other in FORMATS:
            fresh = nn.quantize(Tied(), other)
            if other == format:
                fresh.load_state_dict(state)
                assert fresh(ids).tolist() == model(ids).tolist()
            else:
                with pytest.raises(ty.ModelError, match=r"blocks\.0\.(codes|scales)"):
                    fresh.load_state_dict(state)


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_activations_are_rounded_in_blocks_on_request(format, rows):
    layer = nn.quantize(linear(normal(9, 96)), format, activations=True)
    blocks = normal(rows, 3, 32, seed=1) * np.float32([[100], [0], [0.01]])
    steps = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    rounded = np.rint(blocks / np.where(steps == 0, 1, steps)) * steps
    expected = rounded.reshape(rows, 96).astype(np.float64) @ decoded(layer).T
    np.testing.assert_allclose(layer(blocks.reshape(rows, 96)).numpy(), expected, atol=2e-3)
    assert np.abs(blocks.reshape(rows, 96) @ decoded(layer).T - expected).max() > 0.1
    for value in (np.nan, np.inf):
        blocks[0, 1, 5] = value
        assert not np.isfinite(layer(blocks.reshape(rows, 96)).numpy()[0]).any()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="not to 'int3'"):
        nn.quantize(nn.Linear(2, 2), "int3")
    with pytest.raises(ValueError, match="need int8 or int4 weights"):
        nn.quantize(nn.Linear(2, 2), "float8", activations=True)
    with pytest.raises(TypeError, match=r"see ty\.quantize"):
        nn.quantize(ty.ones(2), "int8")
    layer = nn.quantize(nn.Linear(2, 2), "int8")
    with pytest.raises(ValueError, match="no Linear or Embedding that is not yet quantised"):
        nn.quantize(layer, "int4")
    with pytest.raises(ValueError, match="weight cannot be set"):
        layer.weight = ty.ones((2, 2))
    with pytest.raises(ValueError, match=r"shape \(\.\.\., 2\), not \(3,\)"):
        layer(ty.ones(3))


@pytest.mark.parametrize("transform", [lambda function: function, ty.compile])
def test_a_gradient_passes_through_the_rounding_of_activations(transform):
    with ty.options(device="reference"):
        layer = nn.quantize(linear(normal(9, 64)), "int8", activations=True)
        gradient = transform(ty.grad(lambda x: layer(x).sum()))(ty.asarray(normal(64, seed=1)))
        np.testing.assert_allclose(gradient.numpy(), decoded(layer).sum(0), atol=1e-5)
