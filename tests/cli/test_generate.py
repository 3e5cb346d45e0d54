import re

import pytest

from tarry import models
from tarry.cli import main
from tests.models import tiny

TOKENIZER = tiny.byte_tokenizer()


def reply(weights, prompt, count, kind="llama"):
    ids = TOKENIZER.encode(prompt, add_special_tokens=False).ids
    return tiny.greedy(kind, weights, ids, count)


def test_text_goes_to_stdout_and_speed_to_stderr(tmp_path, capsys):
    weights = tiny.write_model(tmp_path, "llama")
    assert main(["generate", str(tmp_path), "Hello", "--max-tokens", "12"]) == 0
    out, err = capsys.readouterr()
    assert out == TOKENIZER.decode(reply(weights, "<s>Hello", 12)) + "\n"
    assert re.fullmatch(r"12 tokens in .* \d+\.\d tokens/s; .* prompt of 6\n", err)


@pytest.mark.parametrize(("flags", "prompt"), [([], "<s>user: Hi\nbot:"), (["--raw"], "<s>Hi")])
def test_the_chat_template_applies_unless_raw(tmp_path, capsys, flags, prompt):
    weights = tiny.write_model(tmp_path, "llama")
    template = "{{ bos_token }}{{ messages[0].role }}: {{ messages[0].content }}\nbot:"
    settings = {"chat_template": template, "bos_token": "<s>"}
    tiny.write_json(tmp_path / "tokenizer_config.json", settings)
    assert main(["generate", str(tmp_path), "Hi", "--max-tokens", "8", *flags]) == 0
    out, err = capsys.readouterr()
    assert out == TOKENIZER.decode(reply(weights, prompt, 8)) + "\n"
    assert err.endswith(f"prompt of {len(prompt) - 2}\n")


def test_the_end_of_sequence_token_is_not_shown(tmp_path, capsys):
    [first] = reply(tiny.random_weights("llama"), "<s>Hello", 1)
    tiny.write_model(tmp_path, "llama", eos_token_id=first)
    assert main(["generate", str(tmp_path), "Hello"]) == 0
    out, err = capsys.readouterr()
    assert out == "\n" and err.startswith("1 token in")


def test_the_default_length_shrinks_to_fit_the_context(tmp_path, capsys):
    tiny.write_model(tmp_path, "gpt2")
    assert main(["generate", str(tmp_path), "x" * 59]) == 0
    assert capsys.readouterr().err.startswith("4 tokens in")


def test_a_seed_repeats_the_draws(tmp_path, capsys):
    tiny.write_model(tmp_path, "llama")
    outputs = []
    for seed in "112":
        flags = ["--max-tokens", "20", "--temperature", "3", "--seed", seed]
        assert main(["generate", str(tmp_path), "Hello", *flags]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] != outputs[2]


def test_the_flags_mean_what_the_arguments_mean(tmp_path, capsys):
    tiny.write_model(tmp_path, "llama")
    flags = "--max-tokens 12 --temperature 4 --top-k 9 --top-p 0.7 --seed 3 --quantize int4"
    assert main(["generate", str(tmp_path), "Hello", *flags.split()]) == 0
    model, prompt = models.load(tmp_path, "int4"), TOKENIZER.encode("Hello").ids
    expected = model.generate(prompt, 12, temperature=4, top_k=9, top_p=0.7, seed=3)
    assert capsys.readouterr().out == TOKENIZER.decode(list(expected)) + "\n"


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("gpt2", [""], "the prompt is empty"),
        ("gpt2", ["x" * 100], "101 tokens, which leaves no room in the model's context of 64"),
        ("gpt2", ["x", "--max-tokens", "63"], "there is room for 62 new ones"),
        ("gpt2", ["x", "--max-tokens", "0"], "--max-tokens must be at least 1"),
        ("gpt2", ["x", "--temperature", "-1"], "temperature must be"),
        ("gpt2", ["x", "--top-p", "1.5", "--quantize", "int8"], "top_p must be"),
        ("gpt2", ["x"], "model.safetensors is cut off or damaged"),
        ("bert", ["x"], "try `tarry embed`"),
    ],
)
def test_a_mistake_is_one_line_and_is_found_before_the_weights_are_read(
    tmp_path, capsys, kind, arguments, message
):
    tiny.write_model(tmp_path, kind)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert main(["generate", str(tmp_path), *arguments]) == 1
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1
    assert err.startswith("tarry: error: ") and message in err
