import numpy as np
import pytest

import tarry as ty
from tests.support import windows


def case(seed, transposed):
    rng = np.random.default_rng(seed)
    rank, groups, channels, features = map(int, rng.integers(1, 4, 4))
    window, stride, dilation = (rng.integers(1, top, rank) for top in (6 - rank, 5, 4))
    padding, spans = rng.integers(0, 4, (rank, 2)), (window - 1) * dilation + 1
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    if transposed:
        options["output_padding"] = rng.integers(0, np.maximum(stride, dilation))
        least, leading = (padding.sum(1) - spans) // stride + 2, (groups * channels, features)
    else:
        least, leading = spans - padding.sum(1), (groups * features, channels)
    space = np.maximum(least, 1) + rng.integers(0, 6 - rank, rank)
    shapes = (2, groups * channels, *space), (*leading, *window), groups * features
    options = {name: value.tolist() for name, value in options.items()} | {"groups": groups}
    return *(rng.normal(size=shape).astype(np.float32) for shape in shapes), options


@pytest.mark.parametrize(("device", "seeds"), [("reference", 60), ("cpu", 6)])
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_against_the_definition(name, device, seeds):
    for seed in range(seeds):
        x, weight, bias, options = case(seed, name == "conv_transpose")
        with ty.options(device=device):
            given = windows.channels_last(x) if seed % 2 else ty.asarray(x)
            found = getattr(ty, name)(given, weight, bias, **options)
        wanted = getattr(windows, name)(x, weight, **options)
        wanted += bias.reshape(-1, *[1] * (x.ndim - 2))
        assert found.shape == wanted.shape and found.is_contiguous("channels_last")
        np.testing.assert_allclose(found.numpy(), wanted, atol=2e-5, err_msg=f"seed {seed}")


def test_same_padding_puts_the_odd_unit_at_the_end():
    x, weight = ty.asarray([[[1, 2, 3, 4]]]), ty.asarray([[[100, 10, 1]]])
    assert ty.conv(x, weight[..., 1:], padding="same").tolist() == [[[12, 23, 34, 40]]]
    assert ty.conv(x, weight, padding="same", stride=2).tolist() == [[[123, 340]]]
    assert ty.conv(x, weight, padding="valid").tolist() == [[[123, 234]]]


@pytest.mark.parametrize("function", [ty.conv, ty.conv_transpose])
def test_halves_accumulate_in_float32(function):
    x, weight = ty.ones((1, 4096, 1), ty.bfloat16), ty.ones((1, 4096, 1), ty.bfloat16)
    weight = weight if function is ty.conv else weight.transpose((1, 0, 2))
    found = function(x, weight)
    assert (found.dtype, found.item()) == (ty.bfloat16, 4096)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_empty_batches_and_channels(device):
    with ty.options(device=device):
        assert ty.conv(ty.ones((0, 2, 5)), ty.ones((3, 2, 2))).numpy().shape == (0, 3, 4)
        found = ty.conv_transpose(ty.ones((1, 0, 2)), ty.ones((0, 1, 2)), [7.0], stride=2)
        assert found.tolist() == [[[7.0] * 4]]


def test_a_transposed_convolution_multiplies_no_inserted_zero():
    # A zero of either operand would turn an infinity of the other into NaN.
    weight = ty.asarray([[[ty.inf, 1.0]]])
    found = ty.conv_transpose(ty.ones((1, 1, 2)), weight, stride=3)
    assert found.tolist() == [[[ty.inf, 1.0, 0.0, ty.inf, 1.0]]]
    found = ty.conv_transpose(ty.asarray([[[ty.inf, 1.0]]]), ty.ones((1, 1, 3)), stride=2)
    assert found.tolist() == [[[ty.inf, ty.inf, ty.inf, 1.0, 1.0]]]


def test_the_kernels_of_a_transposed_convolution_do_not_grow_with_its_stride():
    with ty.options(device="cpu"):
        x, weight = ty.ones((1, 4, 3, 3)).eval(), ty.ones((4, 2, 16, 16)).eval()
        before = ty.metrics()
        assert (ty.conv_transpose(x, weight, stride=16).numpy() == 4).all()
    assert (ty.metrics() - before).kernels_run <= 3


def test_a_cropped_transposed_convolution_runs_on_tiles():
    with ty.options(device="cpu"):
        x, weight = np.ones((1, 64, 8, 8), np.float32), np.ones((64, 64, 4, 4), np.float32)
        assert "in tiles" in str(ty.explain(ty.conv_transpose(x, weight, stride=2, padding=1)))


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_one_executable_serves_any_batch_and_image_size(device):
    rng = np.random.default_rng(0)
    first, second = (rng.normal(size=(3, 3, 3, 3)).astype(np.float32) for _ in range(2))

    def network(x):
        x = ty.conv(x, first, stride=2, padding="same")
        x = ty.conv(x, first, stride=2, padding=1)
        return ty.conv_transpose(x, second, stride=2, padding=1, output_padding=1)

    shape = (ty.Dim("batch"), 3, ty.Dim("height", min=1), ty.Dim("width", min=1))
    with ty.options(device=device):
        fast = ty.compile(network, args=[ty.InputInfo(shape, ty.float32)])
    for size in (2, 3, 9, 12), (1, 3, 1, 2), (0, 3, 4, 4), (3, 3, 17, 6):
        x = rng.normal(size=size).astype(np.float32)
        np.testing.assert_allclose(fast(x).numpy(), network(ty.asarray(x)).numpy(), atol=2e-4)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (((3, 8), (4, 3)), {}, r"\(batch, channels, \*space\), not \(3, 8\)"),
        (((1, 3, 8, 8), (4, 3, 3)), {}, "needs as many axes"),
        (((1, 8, 8, 3), (4, 3, 3, 3)), {}, "has 8 channels on axis 1.* takes 3"),
        (((1, 4, 8), (3, 2, 3)), {"groups": 2}, "2 groups cannot share"),
        (((1, 3, 8), (4, 3, 3), (3,)), {}, r"bias has shape \(3,\), and needs \(4,\)"),
        (((1, 3, 4), (4, 3, 3)), {"dilation": 2}, "spans 5 does not fit along axis 2"),
        (((1, 3, 8), (4, 3, 0)), {}, "window is empty"),
        (((1, 3, 8), (4, 3, 3)), {"stride": 0}, "stride must be at least 1"),
        (((1, 3, 8), (4, 3, 3)), {"stride": 1.5}, "stride must be an integer"),
        (((1, 3, 8), (4, 3, 3)), {"padding": -1}, "padding must be at least 0"),
        (((1, 3, 8), (4, 3, 3)), {"padding": (1, 1)}, "one for each of the 1 axes"),
        (((1, 3, 8), (4, 3, 3)), {"padding": "full"}, "'same', 'valid' or numbers"),
        (((1, 3, 8), (4, 3, 3)), {"padding": 1 << 60}, "too many elements"),
    ],
)
def test_mistakes(shapes, options, message):
    with pytest.raises(ty.TarryError, match=message):
        ty.conv(*map(ty.ones, shapes), **options)


def test_mistakes_with_the_transpose():
    x, weight = ty.ones((1, 3, 2)), ty.ones((3, 4, 3))
    with pytest.raises(ty.ArgumentError, match="less than the stride"):
        ty.conv_transpose(x, weight, stride=2, output_padding=2)
    with pytest.raises(ty.ShapeError, match="nothing is left"):
        ty.conv_transpose(x, weight, padding=2)


def test_a_stride_that_no_index_could_hold_is_refused():
    with pytest.raises(ty.ArgumentError, match="stride must be at most"):
        ty.conv(ty.ones((1, 1, 4)), ty.ones((1, 1, 2)), stride=2**70)
