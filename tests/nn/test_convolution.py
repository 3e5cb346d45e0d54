import numpy as np
import pytest

import tarry as ty
from tarry import nn
from tests.support import windows

X = np.random.default_rng(0).normal(size=(2, 4, 7, 6)).astype(np.float32)


@pytest.mark.parametrize(
    ("mode", "border"),
    [("zeros", "constant"), ("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")],
)
def test_same_padding_in_each_mode(mode, border):
    layer = nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(1, 2), groups=2, padding_mode=mode)
    padded = np.pad(X, [(0, 0), (0, 0), (0, 1), (2, 2)], border)
    options = {"stride": 1, "padding": [(0, 0)] * 2, "dilation": (1, 2), "groups": 2}
    wanted = windows.conv(padded, layer.weight.numpy(), **options)
    np.testing.assert_allclose(layer(X), wanted + layer.bias.numpy()[:, None, None], atol=1e-5)


def test_the_transpose_without_a_batch_axis():
    layer = nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, bias=False)
    options = {"stride": 2, "padding": [(1, 1)] * 2, "output_padding": 1, "dilation": 1}
    wanted = windows.conv_transpose(X, layer.weight.numpy(), groups=2, **options)
    np.testing.assert_allclose(layer(X[1]), wanted[1], atol=1e-5)


def test_pools_and_resizing():
    options = {"stride": (2, 2), "padding": [(1, 1)] * 2, "dilation": (1, 1), "ceil_mode": True}
    for layer, wanted in [
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True), windows.pool("max", X, (3, 3), **options)),
        (nn.AvgPool2d(3, 2, 1, True), windows.pool("avg", X, (3, 3), **options)),
        (nn.AdaptiveAvgPool2d(1), X.mean((2, 3), keepdims=True)),
        (nn.AdaptiveAvgPool2d((3, None)), windows.interpolate(X, (3, 6), mode="area")),
        (nn.Upsample(9, mode="bicubic"), windows.interpolate(X, (9, 9), mode="cubic")),
    ]:
        np.testing.assert_allclose(layer(X), wanted, atol=1e-5)


def test_every_layer_keeps_a_convolutions_memory_order():
    x = nn.Conv2d(4, 4, 1)(X)
    for layer in [
        nn.BatchNorm2d(4).eval(),
        nn.Dropout(),
        nn.LeakyReLU(inplace=True),
        nn.ReLU6(),
        nn.MaxPool2d(2, 1),
        nn.AdaptiveAvgPool2d((2, 1)),
        nn.Upsample(scale_factor=3),
    ]:
        x = layer(x)
        assert x.is_contiguous("channels_last"), layer


def test_batch_norm_the_residual_and_the_activation_fuse_into_the_convolution():
    convolution, norm = nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16).eval()
    x = windows.channels_last(np.ones((1, 16, 32, 32), np.float32))
    ty.eval(x, convolution, norm)
    with ty.options(threads=1):
        convolution(x).eval()
        start = ty.metrics()
        convolution(x).eval()
        middle = ty.metrics()
        ty.relu(norm(convolution(x)) + x).eval()
    alone, fused = middle - start, ty.metrics() - middle
    # One more kernel, on the channels alone, finds their scales.
    assert fused.kernels_run <= alone.kernels_run + 1
    assert fused.bytes_allocated < alone.bytes_allocated + x.size


def test_mistakes():
    with pytest.raises(ty.ShapeError, match=r"\(batch, 3, height, width\), not \(1, 8, 8, 3\)"):
        nn.Conv2d(3, 4, 3)(ty.ones((1, 8, 8, 3)))
    with pytest.raises(ty.ArgumentError, match="multiples of groups"):
        nn.Conv1d(3, 4, 3, groups=2)
    with pytest.raises(ty.ArgumentError, match="kernel_size is one number or 2"):
        nn.MaxPool2d((1, 2, 3))
    with pytest.raises(ty.ArgumentError, match="'same' with a stride of 1"):
        nn.Conv1d(3, 4, 3, stride=2, padding="same")
    with pytest.raises(ty.ShapeError, match="height, width"):
        nn.Upsample(4, mode="bilinear")(ty.ones((3, 8, 8)))
