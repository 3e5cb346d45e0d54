import json

import pytest

from benchmarks import decode
from benchmarks.decode import Generation


def test_tarry_is_compared_with_the_faster_dtype_and_checked_in_every_round():
    summary = decode.summarise(
        {
            "tarry": [
                Generation([1, 2, 3], 10, 5),
                Generation([1, 2, 9], 60, 0),
                Generation([1, 2, 3], 70, 0),
            ],
            "transformers": [Generation([1, 2, 3], 10, None)],
            "transformers.auto": [Generation([7, 7, 7], 20, None)],
        }
    )
    assert (summary["speed_up"], summary["late_kernels"], summary["same_tokens"]) == (3, 5, 2)


@pytest.mark.slow
@pytest.mark.peers
def test_the_command_reports_every_library(capsys):
    model = "openai-community/gpt2"
    assert decode.main(["-m", model, "-r", "1", "-t", "8", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report["models"][model]["tokens_per_second"]) == list(decode.LIBRARIES)
    assert report["models"][model]["same_tokens"] == 8
    assert model in decode.render(report)[0]
