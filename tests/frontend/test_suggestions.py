import re

import pytest

import tarry as ty
from tarry.frontend import suggestions


@pytest.mark.parametrize(
    ("mistake", "kind", "advice"),
    [
        (lambda x: x.softmax, AttributeError, "use ty.softmax(x, ...)"),
        (lambda x: x.relu_, AttributeError, "x[...] = ty.relu(x, ...)"),
        (lambda x: x.view, AttributeError, "x.reshape(shape)"),
        (lambda x: x.permute, AttributeError, "ty.permute_dims"),
        (lambda x: x.unsqueeze, AttributeError, "ty.expand_dims"),
        (lambda x: x.float, AttributeError, "x.astype(ty.float32)"),
        (lambda x: x.repeat, AttributeError, "ty.tile"),
        (lambda x: x.size(0), TypeError, "x.shape[0]"),
        (lambda x: ty.where(x > 0), TypeError, "ty.nonzero(mask)"),
        (lambda x: ty.reshape(x), TypeError, "reshape is missing shape"),
        (lambda x: x.shpe, AttributeError, "did you mean x.shape?"),
        (lambda x: ty.cat, AttributeError, "use ty.concat"),
        (lambda x: ty.sofmax, AttributeError, "did you mean ty.softmax?"),
        (lambda x: x.sum(dim=0), TypeError, "write axis="),
        (lambda x: x.squeeze(dim=0), TypeError, "write axis="),
        (lambda x: ty.mean(x, keepdim=True), TypeError, "write keepdims="),
        (lambda x: x.var(dim=0), TypeError, "for PyTorch's n - 1, pass correction=1"),
        (lambda x: x.max(dim=0), TypeError, "ty.max_with_index"),
        (lambda x: x.transpose(0, 1), ValueError, "x.transpose((1, 0, 2))"),
        (lambda x: x[0].transpose(0, 1), ValueError, "x.transpose((1, 0))"),
        (lambda x: ty.transpose(x, -1, -2), ValueError, "x.transpose((0, 2, 1))"),
        (lambda x: x.flatten(1), ValueError, "x.reshape(x.shape[0], -1)"),
        (lambda x: ty.sum(x, 0, ty.int8), TypeError, "name the rest, as dtype=, keepdims=, out="),
        (lambda x: ty.round(x, 2), TypeError, "ty.round(x * 100) / 100"),
        (lambda x: ty.fft.rfft2, AttributeError, "ty.fft.rfftn(x, axes=(-2, -1))"),
        (lambda x: x.strides, AttributeError, "x.is_contiguous(order)"),
        (lambda x: x.sum(True), TypeError, "an axis must be an integer, not True"),
        (lambda x: x.var(ddof=1, correction=0), ValueError, "give only one"),
        (lambda x: x > 0 and x < 1, ValueError, "Use ty.any or ty.all"),
    ],
)
def test_a_mistake_is_told_our_spelling_at_its_line(mistake, kind, advice):
    with pytest.raises(kind, match=re.escape(advice)) as caught:
        mistake(ty.zeros((2, 3, 4)))
    assert caught.value.source.code is mistake.__code__


def test_numpys_transposes_are_taken():
    x = ty.zeros((2, 3, 4))
    assert x.transpose().shape == x.transpose(2, 1, 0).shape == x.transpose((2, 1, 0)).shape
    assert x[0].transpose(1, 0).shape == (4, 3)


def test_every_renaming_leads_somewhere():
    for ours in suggestions._RENAMED.values():
        found = ty
        for part in ours.split("."):
            found = getattr(found, part)


def test_an_error_shows_each_operand_with_its_name_and_line():
    hidden = ty.Tensor(ty.zeros((2, 3)), name="hidden", axis_names=("batch", None))
    bias = ty.zeros(4)
    with pytest.raises(ty.ShapeError) as caught:
        hidden + bias
    text = str(caught.value)
    assert "the left operand 'hidden', float32[batch=2, 3], was made at" in text
    assert "bias = ty.zeros(4)" in text and "^" * len("hidden + bias") in text
