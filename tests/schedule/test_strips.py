import pytest

import tarry as ty
from benchmarks import workloads
from tests.support.counting import arrays, checked


def grouped_causal_attention(xp, q, k, v):
    groups, heads, length, width = q.shape
    scores = xp.reshape(q @ k[:, None].mT, (groups * heads, length, length))
    positions = xp.arange(length)
    weights = workloads.softmax(xp, xp.where(positions <= positions[:, None], scores, -1e30))
    attended = xp.reshape(weights, (groups, heads, length, length)) @ v[:, None]
    return xp.reshape(xp.permute_dims(attended, (2, 0, 1, 3)), (length, groups * heads * width))


@pytest.mark.parametrize(
    ("program", "shapes", "temporary"),
    [
        (workloads.attention, [(3, 1501, 16)] * 3, 3 * 1501 * 1501),
        (workloads.attention, [(200, 130, 8)] * 3, 200 * 130 * 130),
        (grouped_causal_attention, [(2, 3, 1100, 8), (2, 1100, 8), (2, 1100, 8)], 6 * 1100 * 1100),
        (workloads.mlp, [(20_001, 8), (8, 400), (400,), (400, 9)], 20_001 * 400),
    ],
)
def test_a_large_temporary_between_products_never_exists_whole(program, shapes, temporary):
    with ty.options(threads=1):
        assert checked(program, *arrays(*shapes)).bytes_allocated < 4 * temporary / 2
    with ty.options(threads=3):
        checked(program, *arrays(*shapes))


def test_a_temporary_that_is_also_wanted_or_read_across_rows_is_whole():
    def with_weights(xp, q, k, v):
        weights = workloads.softmax(xp, q @ k.mT)
        return weights, weights @ v

    def across_rows(xp, q, k, v):
        return workloads.softmax(xp, q @ k.mT).mT @ v

    for program in (with_weights, across_rows):
        checked(program, *arrays(*[(9, 200, 8)] * 3))


def test_strips_of_symbolic_sizes():
    compiled = ty.compile(lambda *inputs: workloads.attention(ty, *inputs))

    def attention(xp, *inputs):
        return compiled(*inputs) if xp is ty else workloads.attention(xp, *inputs)

    for heads, length in [(9, 200), (10, 210), (11, 1), (2, 401), (0, 5), (3, 193)]:
        checked(attention, *arrays(*[(heads, length, 8)] * 3))


@pytest.mark.parametrize(("width", "hidden", "has_strips"), [(384, 1536, False), (64, 4096, True)])
def test_large_weights_are_read_by_strips_only_to_avoid_a_wide_result(width, hidden, has_strips):
    shapes = [(8, 128, width), (width, hidden), (hidden, width)]
    x, up, down = (ty.zeros(shape).eval() for shape in shapes)
    explanation = str(ty.explain(ty.tanh(x @ up) @ down))
    assert ("rows at a time" in explanation) == has_strips


def test_short_sequences_do_not_each_stream_the_weights():
    x, up, down = (ty.zeros(shape).eval() for shape in [(128, 8, 64), (64, 512), (512, 64)])
    explanation = str(ty.explain(ty.tanh(x @ up) @ down))
    assert "rows at a time" not in explanation


def test_a_few_strips_are_shared_among_the_threads():
    batch, length = ty.Dim("batch"), ty.Dim("length")
    shapes = [(96, 640), (640,), (640, 40)]
    rows = ty.InputInfo((batch, length, 96), ty.float32)
    infos = [rows, *(ty.InputInfo(shape, ty.float32) for shape in shapes)]
    compiled = ty.compile(lambda *inputs: workloads.mlp(ty, *inputs), args=infos)

    def mlp(xp, *inputs):
        return compiled(*inputs) if xp is ty else workloads.mlp(xp, *inputs)

    for sizes in [(1, 1), (1, 16), (1, 200), (3, 50), (2, 577), (9, 30), (30, 5), (0, 4), (2, 0)]:
        inputs = arrays((*sizes, 96), *shapes)
        checked(mlp, *inputs)
        results = set()
        for threads in (1, 2, 7):
            with ty.options(threads=threads):
                results.add(compiled(*inputs).numpy().tobytes())
        assert len(results) == 1


def test_attention_is_not_split_by_the_chain_that_makes_its_queries():
    def layer(xp, x, weight, k, v):
        q = xp.permute_dims(xp.reshape(x @ weight, (8, 512, 4, 16)), (0, 2, 1, 3))
        return workloads.softmax(xp, q @ k.mT) @ v

    inputs = arrays((8, 512, 32), (32, 64), (8, 4, 512, 16), (8, 4, 512, 16))
    with ty.options(threads=1):
        assert checked(layer, *inputs).bytes_allocated < 4 * (8 * 4 * 512 * 512) / 2
