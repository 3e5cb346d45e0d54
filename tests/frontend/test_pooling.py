import numpy as np
import pytest

import tarry as ty
from tests.support import windows


@pytest.mark.parametrize(("device", "seeds"), [("reference", 80), ("cpu", 4)])
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_against_the_definition(kind, device, seeds):
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        rank = rng.integers(1, 4)
        window, stride, dilation = (rng.integers(1, top, rank) for top in (5, 4, 3))
        spans = (window - 1) * dilation + 1
        padding = rng.integers(0, spans[:, None], (rank, 2))
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        options["ceil_mode"] = bool(rng.integers(2))
        if kind == "avg":
            options["count_include_pad"] = bool(rng.integers(2))
        least = spans - padding.sum(1) - (stride - 1) * options["ceil_mode"]
        x = rng.normal(size=(2, 3, *np.maximum(least, 1) + rng.integers(0, 5, rank))).astype("f")
        with ty.options(device=device):
            given = windows.channels_last(x) if seed % 2 else ty.asarray(x)
            found = getattr(ty, f"{kind}_pool")(given, window, **options)
        wanted = windows.pool(kind, x, window, **options)
        assert found.shape == wanted.shape, seed
        assert found.is_contiguous("channels_last" if seed % 2 else "C")
        np.testing.assert_allclose(found.numpy(), wanted, atol=1e-6, err_msg=f"seed {seed}")


def test_nan_wins_and_padding_never_does():
    found = ty.max_pool(ty.asarray([[[-ty.inf, 1.0, ty.nan, -5.0]]]), 2, padding=1)
    np.testing.assert_array_equal(found.numpy(), [[[-np.inf, np.nan, -5.0]]])
    assert ty.max_pool(ty.full((1, 1, 1), -7, dtype=ty.int8), 3, padding="same").item() == -7


def test_halves_are_added_in_float32():
    assert ty.avg_pool(ty.full((1, 1, 8), 60000, dtype=ty.float16), 8).item() == 60000


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_one_executable_serves_any_size(device):
    def pools(x):
        x = ty.max_pool(x, 3, stride=2, padding=1, ceil_mode=True)
        return ty.avg_pool(x, 2, padding=1, ceil_mode=True), ty.avg_pool(
            x, 3, stride=2, padding="same", count_include_pad=False
        )

    shape = (ty.Dim("batch"), 2, ty.Dim("height", min=1), ty.Dim("width", min=1))
    with ty.options(device=device):
        fast = ty.compile(pools, args=[ty.InputInfo(shape, ty.float32)])
    for size in (2, 2, 9, 12), (1, 2, 1, 2), (3, 2, 7, 6):
        x = np.random.default_rng(0).normal(size=size).astype(np.float32)
        for found, wanted in zip(fast(x), pools(ty.asarray(x))):
            np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-6)


def test_mistakes():
    with pytest.raises(ty.ShapeError, match=r"as in x\[None\]"):
        ty.max_pool(ty.ones((4, 4)), 2)
    with pytest.raises(ty.ShapeError, match="spans 5 does not fit along axis 3"):
        ty.max_pool(ty.ones((1, 1, 5, 4)), 5)
    with pytest.raises(ty.ArgumentError, match="would fill a whole window"):
        ty.avg_pool(ty.ones((1, 1, 4)), 2, padding=2)
    with pytest.raises(ty.ShapeError, match="is empty"):
        ty.avg_pool(ty.ones((1, 1, 0)), 2, padding=1)
