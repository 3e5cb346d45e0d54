import pytest

import tarry as ty


def named(*names):
    return ty.Tensor(ty.ones((3,) * len(names)), axis_names=names)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: ty.exp(x) * 2, ("batch", "time")),
        (lambda x: named("a", None, "time") + x, ("a", "batch", "time")),
        (lambda x: ty.where(x > 0, 1, ty.ones(3)), ("batch", "time")),
        (lambda x: x.T + 1, ("time", "batch")),
        (lambda x: x.sum("time"), ("batch",)),
        (lambda x: x.T.mean(("batch",), keepdims=True), ("time", "batch")),
        (lambda x: ty.softmax(x, axis="batch"), ("batch", "time")),
        (lambda x: ty.max_with_index(x, "batch")[1], ("time",)),
        (lambda x: x[0, None, 1:], (None, "time")),
        (lambda x: x[:, [0, 1]], ("batch", None)),
        (lambda x: x[x[:, 0] > 0], (None, "time")),
        (lambda x: ty.permute_dims(x, ("time", "batch")), ("time", "batch")),
        (lambda x: ty.concat([ty.ones((3, 3)), x], axis="batch"), ("batch", "time")),
        (lambda x: ty.stack([x, x], axis=1), ("batch", None, "time")),
        (lambda x: ty.split(x, 3, axis="time")[0], ("batch", "time")),
        (lambda x: ty.broadcast_to(x[:1], (2, 5, 3)), (None, "batch", "time")),
        (lambda x: ty.roll(x, 1), ("batch", "time")),
        (lambda x: ty.sliding_window_view(x, 3, "time"), ("batch", "time", None)),
        (lambda x: x.copy().astype(ty.int8), ("batch", "time")),
        (lambda x: ty.zeros_like(x), ("batch", "time")),
        (lambda x: ty.cumulative_sum(x, axis="time"), ("batch", "time")),
        (lambda x: x @ named("in", "out"), ("batch", "out")),
        (lambda x: x @ x.T, (None, None)),
        (lambda x: x.reshape(3, 3), (None, None)),
        (lambda x: x.T.reshape(3, 1, 3), (None, None, None)),
        (lambda x: ty.diagonal(x), (None,)),
        (lambda x: ty.add(x, 1, out=ty.empty(0)), ("batch", "time")),
        (lambda x: ty.elementwise(lambda a: a + 1)(x), ("batch", "time")),
        (lambda x: ty.reduce(x, 0, ty.add, "time"), ("batch",)),
        (lambda x: ty.compile(lambda y: y.sum("batch"))(x), ("time",)),
        (lambda x: ty.zeros((2, 3), axis_names=("a", None)), ("a", None)),
    ],
)
def test_results_have_the_right_names_or_none(function, names):
    x = named("batch", "time")
    assert function(x).axis_names == names
    assert x.axis_names == ("batch", "time")


def test_a_name_picks_its_axis_wherever_that_is():
    x = ty.Tensor([[1, 2], [3, 4]], axis_names=("batch", "time"))
    total = ty.compile(lambda x: x.sum("time"))
    assert total(x).tolist() == x.T.sum("time").tolist() == [3, 7]
    x.axis_names = ("time", "batch")
    assert total(x).tolist() == [4, 6]
    x.axis_names = None
    with pytest.raises(ty.ShapeError, match="no axis is named 'time'"):
        total(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + x.T, "'batch' meets 'time' on axis -2"),
        (lambda x: x[:, :1].sum("time", keepdims=True) * named("batch"), "'time' meets 'batch'"),
        (lambda x: named("batch", None) + named("batch"), "'batch' would name two axes"),
        (lambda x: x.__setitem__(..., x.T), "do not line up"),
        (lambda x: ty.concat([x, x.T]), "do not line up"),
        (lambda x: x.sum("tim"), r"the names are \('batch', 'time'\)"),
        (lambda x: setattr(x, "axis_names", ("a",)), "has 2 axes"),
        (lambda x: setattr(x, "axis_names", ("a", "a")), "given to two axes"),
        (lambda x: setattr(x, "axis_names", "ab"), "takes a tuple"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(ty.TarryError, match=message):
        function(named("batch", "time"))
