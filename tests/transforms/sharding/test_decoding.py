import pytest

import tarry as ty
from tarry import models
from tests.models import tiny

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("on_xla")]


def test_a_split_model_generates_what_the_whole_one_does(tmp_path):
    tiny.write_model(tmp_path, "llama")
    model, mesh = models.load(tmp_path, device="xla"), ty.Mesh({"model": 2})
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            is_output = name.endswith(("o_proj.weight", "down_proj.weight"))
            weight[...] = ty.shard(weight, mesh, (None, "model") if is_output else ("model", None))
    whole = models.load(tmp_path, device="reference")
    assert list(model.generate([5, 6, 7], 3)) == list(whole.generate([5, 6, 7], 3))
