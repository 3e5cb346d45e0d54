"""Real checkpoints, and a tiny random model for each option, against transformers in float32."""

import json

import numpy as np
import pytest

import tarry as ty
from tarry import models
from tarry.cli import main
from tests.models import tiny

pytestmark = pytest.mark.peers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPT = "The history of the printing press begins in"
SENTENCES = ["A cat sits on the mat.", "Hi", "Compilers turn programs into machine code, quickly."]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def torch():
    import torch

    with torch.no_grad():
        yield torch


@pytest.fixture
def transformers():
    import transformers

    return transformers


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM, GPT2])
def test_a_real_decoder(torch, transformers, name, record_property):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    expected = theirs.generate(ids, max_new_tokens=32, do_sample=False)
    ours = models.load(name)
    assert list(ours.generate(ids.numpy(), max_tokens=32)) == expected[0, ids.shape[1] :].tolist()
    assert expected.shape[1] == ids.shape[1] + 32

    logits, reference = ours(expected.numpy()).numpy(), theirs(expected).logits.numpy()
    record_property("error", float(np.abs(logits - reference).max() / np.abs(reference).max()))
    tiny.assert_close(logits, reference, share=1e-3)


@pytest.mark.slow
def test_a_real_decoder_compiles_nothing_after_its_first_tokens():
    model = models.load(SMOLLM)
    model.eos_token_ids = ()
    tokens = model.generate([504, 1463, 282], max_tokens=200)
    for _ in range(3):
        next(tokens)
    before = ty.metrics()
    assert len(list(tokens)) == 197
    spent = ty.metrics() - before
    assert (spent.traces, spent.programs_built, spent.kernels_compiled) == (0, 0, 0)


@pytest.mark.slow
def test_a_real_chat(torch, transformers, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    question = "What is the capital of France?"
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    reply = theirs.generate(**chat, max_new_tokens=32, do_sample=False)[
        0, chat.input_ids.shape[1] :
    ]
    assert main(["generate", SMOLLM, question, "--max-tokens", "32"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(reply, skip_special_tokens=True) + "\n"


@pytest.mark.slow
def test_a_real_encoder(torch, transformers, capsys, record_property):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(MINILM, dtype=torch.float32)
    expected = theirs(**batch).last_hidden_state.numpy()
    mask = batch.attention_mask.numpy()
    hidden = models.load(MINILM)(batch.input_ids.numpy(), mask).numpy()
    record_property("error", float(np.abs(hidden - expected).max()))
    np.testing.assert_allclose(hidden, expected, rtol=0, atol=1e-4)

    sums = (expected * mask[:, :, None]).sum(1)
    assert main(["embed", MINILM, *SENTENCES, "--json"]) == 0
    vectors = [entry["embedding"] for entry in json.loads(capsys.readouterr().out)]
    np.testing.assert_allclose(vectors, sums / np.linalg.norm(sums, axis=1)[:, None], atol=1e-5)


def random_model(torch, transformers, folder, kind, options):
    """Both libraries read the same config.json, written as its authors would write it."""
    config = {"model_type": kind, **tiny.CONFIGS[kind], "bos_token_id": None, **options}
    config["eos_token_id"] = None
    tiny.write_json(folder / "config.json", config)
    family = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = family.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    for parameter in model.parameters():
        parameter.normal_(0, 0.5)
    model.save_pretrained(folder, max_shard_size="20KB")
    tiny.write_json(folder / "config.json", config)
    return model


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": False, "rms_norm_eps": 0.1}),
        ("llama", {"num_key_value_heads": 1}),
        ("llama", {"num_key_value_heads": None, "head_dim": 6}),
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True, "hidden_act": "gelu"}),
        ("llama", {"pretraining_tp": 2, "hidden_act": "swish"}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0}}),
        (
            "llama",
            {
                "head_dim": 16,
                "rope_scaling": LLAMA3
                | {"rope_type": "llama3", "original_max_position_embeddings": 64},
            },
        ),
        ("gpt2", {}),
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 20, "layer_norm_epsilon": 0.1}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu_fast"}),
        ("gpt2", {"reorder_and_upcast_attn": True, "activation_function": "gelu_pytorch_tanh"}),
    ],
    ids=str,
)
def test_a_decoder_option(torch, transformers, tmp_path, kind, options):
    theirs = random_model(torch, transformers, tmp_path, kind, options)
    ours = models.load(tmp_path)
    ids = torch.randint(0, 260, (2, 19))
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    tiny.assert_close(ours(ids.numpy()), theirs(ids).logits.numpy())
    expected = theirs.generate(ids[:1], max_new_tokens=8, do_sample=False)[0, 19:]
    assert list(ours.generate(ids[0].numpy(), 8)) == expected.tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"hidden_act": "tanh", "layer_norm_eps": 0.1}, {"type_vocab_size": 3}],
    ids=str,
)
def test_an_encoder_option(torch, transformers, tmp_path, options):
    theirs = random_model(torch, transformers, tmp_path, "bert", options)
    ids = torch.randint(0, 40, (3, 11))
    mask = (torch.arange(11) < torch.tensor([[11], [4], [1]])).long()
    types = torch.randint(0, theirs.config.type_vocab_size, ids.shape)
    expected = theirs(input_ids=ids, attention_mask=mask, token_type_ids=types).last_hidden_state
    hidden = models.load(tmp_path)(ids.numpy(), mask.numpy(), types.numpy())
    tiny.assert_close(hidden, expected.numpy())
