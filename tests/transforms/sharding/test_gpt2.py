"""GPT-2 with its layers split over four devices, as Megatron-LM splits them."""

import numpy as np
import pytest

import tarry as ty
from tarry import models
from tarry.models import decoder
from tests.support.meshes import collectives

pytestmark = [pytest.mark.peers, pytest.mark.slow, pytest.mark.usefixtures("on_xla")]

MESH = ty.Mesh({"model": 4})
SPECS = {
    "c_attn.weight": (None, "model"),
    "c_attn.bias": ("model",),
    "c_fc.weight": (None, "model"),
    "c_fc.bias": ("model",),
    "c_proj.weight": ("model", None),
}
IDS = np.array([[464, 2106, 286, 262, 13570, 1803, 6140, 287]])


def test_tensor_parallel_logits_match_one_devices():
    expected = models.load("openai-community/gpt2", device="cpu")(IDS).numpy()
    model, split = models.load("openai-community/gpt2", device="xla"), []
    for name, weight in model.named_parameters():
        if spec := SPECS.get(".".join(name.split(".")[-2:])):
            weight[...] = ty.shard(weight, MESH, spec)
            split.append(weight)
    ty.eval(split)
    assert len(split) == 6 * model.layer_count
    for weight in split:
        assert [4 * shard.data.size for shard in weight.local_shards] == [weight.size] * 4

    np.testing.assert_allclose(model(IDS).numpy(), expected, atol=1e-5 * abs(expected).max())
    found = collectives(decoder._all_logits)
    # One after attention and one after the MLP. GPT-2 keeps queries, keys and values side by side
    # in one weight, so their activations also move to the devices that have their heads.
    assert found["all-reduce"] == 2 * model.layer_count
    assert found.keys() == {"all-reduce", "collective-permute"}
