"""Each layer, built with the same options as PyTorch's and given its state dict."""

import numpy as np
import pytest

import tarry as ty
from tarry import nn

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def options_for(family, rank, rng):
    """Arguments for a layer that takes 4 channels."""

    def each(low, high):
        return tuple(rng.integers(low, high, rank).tolist())

    def pick(*values):
        return values[rng.integers(len(values))]

    window, stride = each(1, 4), each(1, 4)
    if "Conv" in family:
        options = {"in_channels": 4, "out_channels": 8, "kernel_size": window, "stride": stride}
        options |= {"dilation": each(1, 3), "groups": pick(1, 2, 4), "bias": pick(True, False)}
        if family == "ConvTranspose":
            return options | {"padding": each(0, 3), "output_padding": each(0, stride)}
        options["padding_mode"] = pick("zeros", "reflect", "replicate", "circular")
        return options | pick({"padding": each(0, 3)}, {"padding": "same", "stride": 1})
    if family in ("MaxPool", "AvgPool"):
        options = {"kernel_size": window, "stride": pick(stride, None)}
        options |= {"padding": each(0, np.array(window) // 2 + 1), "ceil_mode": pick(True, False)}
        if family == "MaxPool":
            return options | {"dilation": each(1, 3)}
        return options | {"count_include_pad": pick(True, False)}
    if family == "AdaptiveAvgPool":
        return {"output_size": pick(1, each(1, 12))}
    if family == "Upsample":
        mode = pick(
            "nearest", "area", ["linear", pick("bilinear", "bicubic"), "trilinear"][rank - 1]
        )
        options = {"mode": mode} | pick({"size": each(2, 14)}, {"scale_factor": pick(0.5, 1.5, 2)})
        return options | {
            "align_corners": None if mode in ("nearest", "area") else pick(True, False)
        }
    options = {"eps": pick(1e-5, 0.1), "affine": pick(True, False)}
    if family == "GroupNorm":
        return options | {"num_groups": pick(1, 2, 4), "num_channels": 4}
    options |= {"momentum": pick(0.1, 0.7, None), "track_running_stats": pick(True, True, False)}
    return options | {"num_features": 4}


def compare_gradients(torch, ours, theirs, x, message):
    is_float = x.dtype.kind == "f"
    given = torch.tensor(x, requires_grad=is_float)
    result = theirs(given)
    pull = torch.randn(result.shape) / result.numel() ** 0.5
    (result * pull).sum().backward()
    wanted = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    found, *rest = ty.grad(
        lambda layer, x: ty.sum(layer(x) * pull.numpy()), (0, 1)[: 1 + is_float]
    )(ours, ty.asarray(x))
    assert found.keys() == wanted.keys()
    for mine, other in zip([*found.values(), *rest], [*wanted.values(), given.grad]):
        np.testing.assert_allclose(mine, other, atol=2e-5, err_msg=message)


def compare(torch, name, options, inputs):
    theirs = getattr(torch.nn, name)(**options)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.uniform_(-1, 1)
    ours = getattr(nn, name)(**options)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    for training in True, True, False:
        x = inputs()
        wanted = theirs.train(training)(torch.asarray(x)).detach().numpy()
        found = ours.train(training)(ty.asarray(x)).numpy()
        assert found.shape == wanted.shape, options
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=3e-5, err_msg=str(options))
    compare_gradients(torch, ours.train(), theirs.train(), inputs(), str(options))
    for key, value in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[key], value.numpy(), atol=1e-5, err_msg=key)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    "family",
    [
        *("Conv", "ConvTranspose", "MaxPool", "AvgPool", "AdaptiveAvgPool", "Upsample"),
        *("BatchNorm", "InstanceNorm", "GroupNorm"),
    ],
)
def test_layers_with_spatial_axes(torch, family, rank):
    torch.manual_seed(0)
    name = family if family in ("Upsample", "GroupNorm") else f"{family}{rank}d"
    for seed in range(12):
        rng = np.random.default_rng([rank, seed])
        options, shape = options_for(family, rank, rng), (2, 4, *rng.integers(5, 9, rank))
        with ty.options(device="cpu" if seed < 2 else "reference"):
            compare(torch, name, options, lambda r=rng, s=shape: r.normal(1, 2, s).astype("f"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in ("ReLU", "ReLU6", "SiLU", "GELU", "Sigmoid", "Tanh", "Identity")],
        ("GELU", {"approximate": "tanh"}),
        ("LeakyReLU", {"negative_slope": 0.2}),
        ("Flatten", {"start_dim": 0, "end_dim": 1}),
        ("Linear", {"in_features": 5, "out_features": 3}),
        ("Linear", {"in_features": 5, "out_features": 3, "bias": False}),
        ("LayerNorm", {"normalized_shape": (3, 5), "bias": False}),
        ("LayerNorm", {"normalized_shape": 5, "eps": 0.1}),
        ("RMSNorm", {"normalized_shape": 5}),
        ("RMSNorm", {"normalized_shape": (3, 5), "elementwise_affine": False}),
        ("Embedding", {"num_embeddings": 7, "embedding_dim": 4}),
        ("Embedding", {"num_embeddings": 3, "embedding_dim": 4, "padding_idx": -1}),
    ],
)
def test_other_layers(torch, name, options):
    rng = np.random.default_rng(0)
    if name == "Embedding":
        compare(torch, name, options, lambda: rng.integers(3, size=(2, 3)))
    else:
        compare(torch, name, options, lambda: rng.normal(0, 5, (2, 3, 5)).astype("f"))


@pytest.mark.parametrize("seed", range(24))
def test_cross_entropy(torch, seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 4, [(5,), (6, 5), (3, 5, 4, 2)][seed % 3])
    target = rng.integers(5, size=logits.shape[:1] + logits.shape[2:] if seed % 3 else ())
    options = {"reduction": str(rng.choice(["mean", "sum", "none"]))}
    options["label_smoothing"] = float(rng.choice([0, 0.2]))
    if seed % 4:
        options["ignore_index"] = 2
    else:
        target = rng.uniform(size=logits.shape)
    arrays = [logits, np.asarray(target), rng.uniform(size=5)][: rng.integers(2, 4)]
    wanted = torch.nn.functional.cross_entropy(*map(torch.asarray, arrays), **options)
    with ty.options(device="reference"):
        np.testing.assert_allclose(nn.cross_entropy(*arrays, **options), wanted.numpy(), 1e-12)


@pytest.mark.parametrize("form", ["plain", "causal", "bool", "float"])
@pytest.mark.parametrize("heads", [1, 2, 4])
def test_attention(torch, form, heads):
    rng = np.random.default_rng(heads)
    arrays = [rng.normal(size=(2, count, 6, 8)) for count in (4, heads, heads)]
    if form in ("bool", "float"):
        mask = rng.normal(size=(2, 1, 6, 6))
        arrays.append(mask > 0.5 if form == "bool" else mask)
    wanted = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.asarray, arrays), is_causal=form == "causal", enable_gqa=True
    )
    with ty.options(device="reference"):
        found = nn.scaled_dot_product_attention(*arrays, causal=form == "causal")
    np.testing.assert_allclose(found, wanted.numpy(), atol=1e-12)
