"""transformers' own models, small and with random weights. Nothing may be left to PyTorch."""

import pytest

import tarry as ty

pytestmark = pytest.mark.peers

ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER["intermediate_size"] = 48
MODELS = {
    "BertModel": {"vocab_size": 50, **ENCODER},
    "GPT2LMHeadModel": {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "ResNetForImageClassification": {
        "embedding_size": 8,
        "hidden_sizes": [16, 32],
        "depths": [1, 1],
    },
    "ViTForImageClassification": {"image_size": 32, "patch_size": 8, **ENCODER},
}


def built(name):
    kind = getattr(pytest.importorskip("transformers"), name)
    return kind(kind.config_class(**MODELS[name])).eval()


def inputs_for(torch, name, batch=2, length=9):
    if "Image" in name:
        return {"pixel_values": torch.randn(batch, 3, 32, 32)}
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_one_program_that_agrees_with_eager(torch, compiled, name):
    model, inputs = built(name), inputs_for(torch, name)
    before = ty.metrics()
    with torch.no_grad():
        torch.testing.assert_close(compiled(model)(**inputs)[0], model(**inputs)[0])
    assert (ty.metrics() - before).programs_run == 1


def test_one_program_serves_every_batch_and_length(torch, compiled):
    model = built("BertModel")
    fast = compiled(model, dynamic=True)
    for step, sizes in enumerate([(2, 9), (3, 11), (5, 7), (4, 21), (2, 40)]):
        if step == 2:
            before = ty.metrics()
        inputs = inputs_for(torch, "BertModel", *sizes)
        with torch.no_grad():
            torch.testing.assert_close(fast(**inputs)[0], model(**inputs)[0])
    used = ty.metrics() - before
    assert (used.traces, used.programs_built) == (0, 0)


def test_gradients_agree_with_eager(torch, compiled):
    model, inputs = built("GPT2LMHeadModel"), inputs_for(torch, "GPT2LMHeadModel")
    found, expected = (
        torch.autograd.grad(each(**inputs, labels=inputs["input_ids"]).loss, [*model.parameters()])
        for each in (compiled(model, fullgraph=False), model)
    )
    torch.testing.assert_close(found, expected)
