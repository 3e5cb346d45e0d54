import numpy as np
import pytest

import tarry as ty
from tarry import models
from tests.models import tiny


@pytest.fixture
def bert(tmp_path):
    return tiny.write_model(tmp_path, "bert"), models.load(tmp_path)


def test_padding_on_either_side_changes_nothing(bert):
    weights, model = bert
    ids = np.array([[2, 5, 7, 9, 3], [2, 6, 3, 0, 0], [0, 0, 2, 6, 3]])
    types = np.array([[0, 0, 1, 1, 1], [0] * 5, [0] * 5])
    hidden = model(ids, (ids != 0).astype(np.int64), types).numpy()
    tiny.assert_close(hidden[0], tiny.bert(weights, ids[0], types[0]))
    tiny.assert_close(hidden[1, :3], tiny.bert(weights, ids[1, :3]))
    other = model(np.where(ids == 0, 11, ids), ids != 0, types).numpy()
    np.testing.assert_array_equal(other[ids != 0], hidden[ids != 0])


@pytest.mark.parametrize("mask_for", [np.ones_like, lambda ids: None], ids=["mask", "no mask"])
def test_new_shapes_reuse_the_forward_pass(bert, mask_for):
    weights, model = bert
    for ids in (np.ones((2, 3), np.int64), np.ones((4, 7), np.int64)):
        model(ids, mask_for(ids)).eval()
    before = ty.metrics()
    for ids in ([2, 5, 3], list(range(32)), [4]):
        tiny.assert_close(model(ids, mask_for(ids)), tiny.bert(weights, ids))
    spent = ty.metrics() - before
    assert (spent.traces, spent.kernels_compiled) == (0, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": [1, 1]}, r"shape \(2,\), but input_ids has shape \(2, 2\)"),
        ({"attention_mask": [[1, 1], [0, 0]]}, "row 1 of attention_mask is all padding"),
        ({"attention_mask": [[0.0, -1e4], [0.0, 0.0]]}, r"attention_mask\[0, 1\] is -10000"),
        ({"token_type_ids": [[0, 0], [2, 0]]}, r"token_type_ids\[1, 0\] is 2"),
    ],
)
def test_bad_masks_and_types_are_refused(bert, arguments, message):
    with pytest.raises(ty.TarryError, match=message):
        bert[1]([[2, 3], [2, 3]], **arguments)
