import json

import numpy as np
import pytest

from benchmarks import decode
from benchmarks.decoders import LIBRARIES, ORACLE, Decoder, Entry, LlamaCpp, Transformers
from benchmarks.workers import Rivals


def entry(decoding, prompt):
    return {"decoding": decoding, "prompt": prompt}


def test_each_format_is_compared_with_the_peers_fastest_entry_of_its_width():
    entries = {
        "tarry": entry([10, 60, 70], [100]),
        "tarry.int4": entry([90], []),
        "llama.f16": entry([30], [200]),
        "llama.f16.flash": entry([40], [50]),
        "llama.q4_0": entry([180], []),
        "transformers": entry([10], [400]),
        "transformers.auto": entry([20], [25]),
    }
    assert decode.speed_up(entries, "tarry", LlamaCpp, "decoding") == 1.5
    assert decode.speed_up(entries, "tarry", LlamaCpp, "prompt") == 0.5
    assert decode.speed_up(entries, "tarry", Transformers, "decoding") == 3
    assert decode.speed_up(entries, "tarry", Transformers, "prompt") == 0.25
    assert decode.speed_up(entries, "tarry.int4", LlamaCpp, "decoding") == 0.5
    assert decode.speed_up(entries, "tarry.int4", LlamaCpp, "prompt") is None
    assert decode.speed_up(entries, "tarry.int4", Transformers, "decoding") is None


class Repeater(Decoder):
    """It says one token for ever. As the oracle, it finds that a token's regret is its id."""

    @staticmethod
    def source(model, token):
        return model

    def __init__(self, source, context, token):
        self.token = token

    def generate(self, prompt, count):
        return [self.token] * count

    def weight_bytes(self):
        return 1

    def regrets(self, prompt, tokens):
        return np.array(tokens) / 10


def test_a_text_with_too_much_regret_for_its_width_has_no_figures(monkeypatch, tmp_path):
    monkeypatch.setattr(decode, "encode", lambda model, text: [1, 2])
    entries = {ORACLE: (16, 0), "tarry.int8": (8, 3), "tarry.int4": (4, 3)}
    for name, (bits, token) in entries.items():
        monkeypatch.setitem(LIBRARIES, name, Entry(Repeater, bits, (token,)))
    with Rivals(tmp_path) as rivals:
        results = decode.measure("model", list(entries), rivals, 1, 8, 4)
    assert list(results) == [ORACLE, "tarry.int4"]
    assert results["tarry.int4"]["regret"] == pytest.approx(0.3)
    assert "regret of 0.3" in rivals.failures["tarry.int8"]


@pytest.mark.slow
@pytest.mark.peers
def test_the_command_scores_tarry_with_transformers(capsys):
    model = "openai-community/gpt2"
    flags = ["-m", model, "-l", "tarry", "transformers", "-r", "1", "-t", "8", "-p", "16"]
    assert decode.main([*flags, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    entries = report["models"][model]
    assert list(entries) == ["tarry", "transformers"]
    assert entries["tarry"]["regret"] == 0
    assert entries["tarry"]["weight_bytes"] == entries["transformers"]["weight_bytes"]
    assert model in decode.render(report)[0]
