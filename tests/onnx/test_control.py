import numpy as np
import pytest

import tarry as ty
from tests.onnx.models import assert_agrees, floats, loaded, parsed

BRANCHES = """<
    then_branch = t () => (float[?] r) { r = Neg(x) },
    else_branch = f () => (float[?] r) { r = Concat<axis = 0>(x, x) }
>"""
SUMS = """
g (float[n, 2] x) => (float[2] total, float[?, 2] sums) <int64 zero = {0}, bool yes = {1}> {
    shape = Shape(x)
    rows = Gather(shape, zero)
    start = Constant<value = float[2] {0, 0}>()
    total, sums = Loop(rows, yes, start) <
        body = b (int64 k, bool going, float[2] so_far) => (bool on, float[2] next, float[2] kept) {
            row = Gather(x, k)
            next = Add(so_far, row)
            kept = Identity(next)
            on = Identity(going)
        }
    >
}
"""


def test_a_shape_decides_a_branch_at_each_call(tmp_path):
    text = "g (float[n] x) => (float[?] y) <int64 one = {1}> { n = Size(x) c = Equal(n, one)"
    model = parsed(f"{text} y = If(c) {BRANCHES} }}")
    ours = loaded(model, tmp_path)
    for length in (3, 1, 0, 2, 1):
        assert_agrees(ours, model, x=floats(length))


def test_a_condition_may_be_any_function_of_shapes(tmp_path):
    text = """g (float[n] x) => (float[?] y) <float limit = {1.0}> {
        n = Size(x) f = Cast<to = 1>(n) l = Log(f) c = Less(l, limit)"""
    model = parsed(f"{text} y = If(c) {BRANCHES} }}")
    ours = loaded(model, tmp_path)
    for length in (2, 3, 1, 2):
        assert_agrees(ours, model, x=floats(length))


@pytest.mark.parametrize(
    "start",
    [
        "g (float[n] x, bool c) => (float[?] y) {",
        "g (float[n] x) => (float[?] y) { m = ReduceMax(x) c = Cast<to = 9>(m)",
    ],
)
def test_a_branch_on_the_data_is_refused(start, tmp_path):
    with pytest.raises(ty.ModelError, match="If with a condition that depends on the data"):
        loaded(parsed(f"{start} y = If(c) {BRANCHES} }}"), tmp_path)


def test_a_loop_is_unrolled_as_far_as_a_shape_says(tmp_path):
    ours = loaded(parsed(SUMS), tmp_path)
    for rows in (3, 1, 0, 4):
        results, x = ours(floats(rows, 2)), floats(rows, 2)
        np.testing.assert_allclose(results["sums"].numpy(), x.cumsum(0), rtol=1e-6, strict=True)
        np.testing.assert_allclose(results["total"].numpy(), x.sum(0), rtol=1e-6)
    with pytest.raises(ty.ModelError, match="Loop with more than 1,024 iterations"):
        ours(floats(1025, 2))


def counting(count, test):
    return f"""g (float x) => (float y) <bool yes = {{1}}, int64 two = {{2}}, int64 five = {{5}}> {{
        y = Loop({count}, x) <body = b (int64 k, bool going, float z) => (bool on, float next) {{
            next = Add(z, z)
            on = {test}
        }}>
    }}"""


@pytest.mark.parametrize(
    ("count", "expected"), [('"", yes', 8), ("five, yes", 8), ("two, yes", 4), ('five, ""', 32)]
)
def test_a_loop_ends_by_its_count_or_its_condition(count, expected, tmp_path):
    assert loaded(parsed(counting(count, "Less(k, two)")), tmp_path)(1)["y"].item() == expected


@pytest.mark.parametrize(
    ("test", "message"),
    [("Identity(going)", "more than 1,024 iterations"), ("Less(z, x)", "depends on the data")],
)
def test_a_loop_that_cannot_be_unrolled_is_refused(test, message, tmp_path):
    with pytest.raises(ty.ModelError, match=message):
        loaded(parsed(counting('"", yes', test)), tmp_path)


def test_a_scan_follows_its_axes_and_directions(tmp_path):
    text = """g (float[2] start, float[2, n] x) => (float[2] last, float[2, n] sums) {
        last, sums = Scan(start, x) <
            num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[2] a, float[2] row) => (float[2] next, float[2] kept) {
                next = Add(a, row)
                kept = Identity(next)
            }
        >
    }"""
    ours = loaded(parsed(text), tmp_path)
    assert ours([0, 10], [[1, 2, 3], [4, 5, 6]])["sums"].tolist() == [[6, 5, 3], [25, 21, 16]]
    assert ours([0, 10], floats(2, 0))["sums"].shape == (2, 0)


def test_local_functions_take_attributes_and_have_their_own_opset(tmp_path):
    text = """g (float[1, 2, 2] x) => (float[1, 2, 2] y, float[1, 2, 2] z) {
        y = local.Outer(x)
        z = local.Outer<along = 2>(x)
    }
    <domain: "local", opset_import: ["local" : 1]>
    Outer <along: int = 1> (x) => (y) { y = local.Inner<axis: int = @along>(x) }
    <domain: "local", opset_import: ["" : 11]>
    Inner <axis> (x) => (y) { y = Softmax<axis: int = @axis>(x) }
    """
    results = loaded(parsed(text), tmp_path)(ty.zeros((1, 2, 2)))
    assert [each[0, 0, 0].item() for each in results.values()] == [0.25, 0.5]


def test_a_function_that_calls_itself_is_refused(tmp_path):
    text = """g (float x) => (float y) { y = local.Again(x) }
    <domain: "local", opset_import: ["" : 21, "local" : 1]>
    Again (x) => (y) { a = local.Again(x) b = local.Again(x) y = Add(a, b) }
    """
    with pytest.raises(ty.ModelError, match="nest more than 32 deep"):
        loaded(parsed(text), tmp_path)


def test_sequences_go_in_and_out(tmp_path):
    text = """g (seq(float[?]) parts, float[n] x) => (seq(float[?]) more, float[?] whole) {
        more = SequenceInsert(parts, x)
        whole = ConcatFromSequence<axis = 0>(more)
    }"""
    results = loaded(parsed(text), tmp_path)([[1], [2, 3]], [4])
    assert [each.tolist() for each in results["more"]] == [[1], [2, 3], [4]]
    assert results["whole"].tolist() == [1, 2, 3, 4]
