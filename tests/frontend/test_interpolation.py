import numpy as np
import pytest

import tarry as ty
from tests.support import windows

MODES = [{"mode": mode} for mode in ("nearest", "nearest-exact", "area", "linear", "cubic")]
MODES += [
    {"mode": mode, option: True}
    for mode in ("linear", "cubic")
    for option in ("align_corners", "antialias")
]


@pytest.mark.parametrize(("device", "seeds"), [("reference", 12), ("cpu", 1)])
@pytest.mark.parametrize("options", MODES, ids=str)
def test_against_the_definition(options, device, seeds):
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        old, new = rng.integers(1, 13, (2, (seed + 1) % 3 + 1))
        x = rng.normal(size=(2, 3, *old)).astype(np.float32)
        with ty.options(device=device):
            given = windows.channels_last(x) if seed % 2 else ty.asarray(x)
            found = ty.interpolate(given, new, **options)
        assert found.is_contiguous("channels_last" if seed % 2 else "C")
        wanted = windows.interpolate(x, new, **options)
        np.testing.assert_allclose(found.numpy(), wanted, atol=2e-6, err_msg=f"seed {seed}")


def test_a_scale_factor_places_the_samples_even_when_the_size_is_rounded():
    x = ty.arange(5.0).reshape((1, 1, 5))
    assert ty.interpolate(x, scale_factor=0.5, mode="linear").tolist() == [[[0.5, 2.5]]]
    assert ty.interpolate(x, 2, mode="linear").tolist() == [[[0.75, 3.25]]]


def test_a_nan_reaches_only_the_elements_that_have_a_share_of_it():
    x = ty.asarray([[[1.0, 2.0, 3.0, 4.0, ty.nan]]])
    np.testing.assert_array_equal(ty.interpolate(x, 4, mode="area"), [[[1.5, 2.5, 3.5, np.nan]]])


def test_the_result_is_never_a_view():
    x = ty.ones((1, 1, 2))
    ty.interpolate(x, 2)[...] = 0
    assert x.tolist() == [[[1.0, 1.0]]]


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("options", [MODES[0], MODES[2], MODES[5], MODES[-1]], ids=str)
def test_one_executable_serves_any_size(options, device):
    def resized(x):
        scaled = [ty.interpolate(x, scale_factor=factor, **options) for factor in (2, 1.5)]
        return *scaled, ty.interpolate(x, 5, **options)

    shape = (ty.Dim("batch"), 2, ty.Dim("length", min=1))
    with ty.options(device=device):
        fast = ty.compile(resized, args=[ty.InputInfo(shape, ty.float32)])
    for size in (2, 2, 23), (1, 2, 1), (3, 2, 5):
        x = np.random.default_rng(0).normal(size=size).astype(np.float32)
        for found, wanted in zip(fast(x), resized(ty.asarray(x))):
            np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either size or scale_factor"),
        ({"size": 2, "scale_factor": 2}, "either size or scale_factor"),
        ({"size": (1, 2, 3)}, "one for each of the 2 axes"),
        ({"size": 0}, "each spatial axis needs an element"),
        ({"scale_factor": float("nan")}, "positive number"),
        ({"size": 2, "mode": "bilinear"}, "use 'linear'"),
        ({"size": 2, "align_corners": True}, "are for 'linear' and 'cubic'"),
        ({"size": 2, "mode": "cubic"}, "takes floats, not uint8"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ty.TarryError, match=message):
        ty.interpolate(ty.ones((1, 1, 4, 4), ty.uint8), **options)


@pytest.mark.peers
@pytest.mark.parametrize("options", MODES, ids=str)
def test_against_pytorch(options):
    torch = pytest.importorskip("torch")
    theirs = {"linear": "bilinear", "cubic": "bicubic"}.get(options["mode"], options["mode"])
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(2, 3, *rng.integers(5, 20, 2)))
        sizes = {"size": rng.integers(2, 30, 2).tolist()}
        if seed % 2:
            sizes = {"scale_factor": rng.choice([0.4, 0.5, 0.75, 1.5, 2, 2.37, 3], 2).tolist()}
        wanted = torch.nn.functional.interpolate(
            torch.asarray(x), **sizes, **options | {"mode": theirs}
        )
        found = ty.interpolate(x, **sizes, **options)
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-12, err_msg=str(sizes))
