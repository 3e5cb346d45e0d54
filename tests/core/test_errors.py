import pickle

import pytest

import tarry as ty


def test_an_error_shows_the_line_and_where_each_operand_was_made():
    hidden = ty.zeros((32, 128))
    bias = ty.Tensor([0.0] * 64, name="bias")
    with pytest.raises(ty.ShapeError) as caught:
        _ = ("é", hidden + bias)
    line = caught.value.source.line
    assert str(caught.value).splitlines() == [
        "cannot add shapes (32, 128) and (64,): the last axis is 128 in one and 64 in the other",
        "",
        f"  test_errors.py:{line} in {caught.value.source.function}",
        f'  {line} |         _ = ("é", hidden + bias)',
        "     |                   ^^^^^^^^^^^^^",
        f"  the left operand, float32[32, 128], was made at test_errors.py:{line - 3}",
        f"  {line - 3:2} |     hidden = ty.zeros((32, 128))",
        f"  the right operand 'bias', float32[64], was made at test_errors.py:{line - 2}",
        f'  {line - 2:2} |     bias = ty.Tensor([0.0] * 64, name="bias")',
    ]


def test_code_with_no_file_still_gets_its_place():
    with pytest.raises(ty.ShapeError, match="<typed>:1 in <module>"):
        exec(compile("ty.zeros(2) + ty.zeros(3)", "<typed>", "exec"))


def test_origins_are_left_out_when_capture_is_off():
    with ty.options(capture_source=False), pytest.raises(ty.ShapeError) as caught:
        ty.zeros(2) + ty.zeros(3)
    assert "was made at" not in str(caught.value)


def test_an_error_can_be_sent_to_another_process():
    error = ty.IndexingError("too far")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy)) == (ty.IndexingError, str(error))
