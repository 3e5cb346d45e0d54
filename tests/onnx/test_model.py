import subprocess
import sys

import numpy as np
import onnx
import pytest

import tarry as ty
import tarry.onnx
from tests.onnx.models import assert_agrees, floats, loaded, parsed

ADD = "g (float[n, 2] a, float[n, 2] b) => (float[n, 2] c) { c = Add(a, b) }"
# As PyTorch exports attention with two heads, a position table and a mask.
ATTENTION = """
g (float[batch, length, 8] x, int64[batch, length] mask) => (float[batch, length, 8] y)
<int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[2] heads = {2, 4},
 int64[1] rest = {-1}, int64[2] middle = {1, 2}, float low = {-100.0}, int64[1] second = {1}> {
    shape = Shape(x)
    b = Gather(shape, zero)
    n = Gather(shape, one)
    bs = Unsqueeze(b, first)
    ns = Unsqueeze(n, first)
    places = Slice(table, first, ns, first)
    placed = Add(x, places)
    projected = MatMul(placed, weight)
    split = Concat<axis = 0>(bs, ns, heads)
    parts = Reshape(projected, split)
    q = Transpose<perm = [0, 2, 1, 3]>(parts)
    k = Transpose<perm = [0, 2, 3, 1]>(parts)
    scores = MatMul(q, k)
    wanted = Concat<axis = 0>(bs, second, rest, ns)
    is_kept = Equal(wanted, rest)
    target = Where(is_kept, second, wanted)
    wide = Unsqueeze(mask, middle)
    whole = Expand(wide, target)
    visible = Cast<to = 9>(whole)
    masked = Where(visible, scores, low)
    shares = Softmax(masked)
    mixed = MatMul(shares, q)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    merged = Concat<axis = 0>(bs, ns, rest)
    y = Reshape(back, merged)
}
"""


def test_one_load_serves_every_batch_and_length(tmp_path):
    model = parsed(ATTENTION, table=floats(700, 8), weight=floats(8, 8) / 4)
    ours = loaded(model, tmp_path)
    before = ty.metrics()
    for batch, length in [(1, 1), (1, 9), (3, 1), (2, 2), (5, 33), (1, 700)]:
        mask = (floats(batch, length) < 1).astype(np.int64)
        assert_agrees(ours, model, x=floats(batch, length, 8), mask=mask)
    spent = ty.metrics() - before
    assert (spent.traces, spent.programs_built, spent.kernels_compiled) == (0, 0, 0)


@pytest.mark.parametrize(("opset", "expected"), [(11, 0.25), (12, 0.25), (13, 0.5), (21, 0.5)])
def test_k19_an_operator_means_what_the_models_opset_says(opset, expected, tmp_path):
    text = "g (float[1, 2, 2] x) => (float[1, 2, 2] y) { y = Softmax<axis = 1>(x) }"
    result = loaded(parsed(text, opset), tmp_path)(x=ty.zeros((1, 2, 2)))["y"]
    assert result.tolist() == [[[expected] * 2] * 2]


def test_inputs_go_by_name_in_a_dict_or_in_order(tmp_path):
    model = parsed(ADD.replace("Add", "Sub"))
    model.graph.input[0].name = model.graph.node[0].input[0] = "input.1:0"
    model.graph.input[1].name = model.graph.node[0].input[1] = "self"
    ours, a, b = loaded(model, tmp_path), np.float32([[5, 7]]), ty.asarray([[1.0, 2.0]])
    assert ours.inputs == {"input.1:0": "float32[n, 2]", "self": "float32[n, 2]"}
    for results in (
        ours(a, b),
        ours(a, self=b),
        ours({"self": b, "input.1:0": [[5, 7]]}),
        ours(**{"self": b, "input.1:0": a[:, ::-1][:, ::-1]}),
    ):
        assert results["c"].tolist() == [[4, 5]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"z": 1}, ty.ArgumentError, r"no input 'z': the model takes \(a: float32\[n, 2\], b"),
        ({"b": np.zeros((3, 2))}, ty.DTypeError, "'b' holds float64"),
        ({"b": np.array([["a"]])}, ty.DTypeError, "'b' holds <U1"),
        ({"b": floats(3, 3)}, ty.ShapeError, r"'b' has the shape \(3, 3\)"),
        ({"b": floats(2)}, ty.ShapeError, r"'b' has the shape \(2,\)"),
        ({"b": floats(1, 2)}, ty.ShapeError, "n is 3 in input 'a' and 1 in 'b'"),
        ({"b": "text"}, ty.DTypeError, "input 'b'"),
        ({"b": None}, ty.DTypeError, "input 'b'"),
        ({"b": ty.ones((3, 2), device="reference")}, ty.DeviceError, "'b' is on reference"),
    ],
)
def test_a_wrong_input_is_named(change, error, message, tmp_path):
    ours = loaded(parsed(ADD), tmp_path)
    with pytest.raises(error, match=message) as caught:
        ours({"a": floats(3, 2), "b": floats(3, 2)} | change)
    assert caught.value.source.file == __file__


def test_inputs_are_counted(tmp_path):
    ours, x = loaded(parsed(ADD), tmp_path), floats(1, 2)
    for call, message in [
        (lambda: ours(a=x), "lacks 'b'"),
        (lambda: ours(x, x, x), "gives 3 inputs"),
        (lambda: ours(x, a=x), "'a' is given twice"),
    ]:
        with pytest.raises(ty.ArgumentError, match=message):
            call()


def test_python_numbers_keep_their_fractions(tmp_path):
    ours = loaded(parsed("g (int32 k) => (int32 y) { y = Neg(k) }"), tmp_path)
    assert ours(k=3)["y"].item() == ours(k=np.int32(3))["y"].item() == -3
    with pytest.raises(ty.DTypeError, match="'k' holds float32"):
        ours(k=2.5)


def test_an_initialiser_is_the_default_of_an_input(tmp_path):
    text = "g (float[n] x, int64[2] shape, float scale) => (float[?, ?] y) {"
    text += "r = Reshape(x, shape) y = Mul(r, scale) }"
    ours = loaded(parsed(text, shape=[2, -1], scale=np.float32(2)), tmp_path)
    assert (list(ours.inputs), list(ours.defaults)) == (["x"], ["shape", "scale"])
    x = np.float32([1, 2])
    assert ours(x=x, scale=3)["y"].tolist() == [[3], [6]]
    assert ours(x=x, shape=[1, 2])["y"].tolist() == [[2, 4]]
    assert ours(x)["y"].tolist() == [[2], [4]]
    ours(x=x, scale=4)
    before = ty.metrics()
    assert ours(x=x, scale=5)["y"].tolist() == [[5], [10]]
    assert (ty.metrics() - before).traces == 0
    assert "kernel" in ty.explain(ours)


def test_sizes_that_break_an_assumption_still_get_the_right_answer(tmp_path):
    model = parsed("g (float[?, 2] a, float[?, 2] b) => (float[?, 2] c) { c = Add(a, b) }")
    ours = loaded(model, tmp_path)
    for rows, others in [(3, 3), (1, 4), (4, 1), (0, 0), (0, 1), (2, 2)]:
        assert_agrees(ours, model, a=floats(rows, 2), b=floats(others, 2))
    with pytest.raises(ty.ShapeError, match=r"Add node that makes 'c'.*\(2, 2\) and \(3, 2\)"):
        ours(floats(2, 2), floats(3, 2))


def test_a_size_of_zero_means_to_reshape_that_the_axis_is_kept(tmp_path):
    text = "g (float[a, b] x, float[n] like) => (float[?, ?] y) <int64[1] rest = {-1}> {"
    model = parsed(text + "n = Shape(like) to = Concat<axis = 0>(n, rest) y = Reshape(x, to) }")
    ours = loaded(model, tmp_path)
    for count in (2, 0, 3, 0, 6, 0):
        assert_agrees(ours, model, x=floats(3, 4), like=floats(count))


@pytest.mark.parametrize(("last", "shape"), [(-1, (3, 4)), (0, (3, 0))])
def test_a_size_that_is_worked_out_to_be_zero_keeps_the_axis_too(last, shape, tmp_path):
    text = """g (float[a, b] x, float[n] like) => (float[?, ?] y) {
        n = Shape(like) less = Sub(n, one) to = Concat<axis = 0>(less, last) y = Reshape(x, to)
    }"""
    model = parsed(text, one=[1], last=[last])
    ours = loaded(model, tmp_path, device="reference")
    for count in (1, 4, 1):
        assert_agrees(ours, model, x=floats(*shape), like=floats(count))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Squeeze(found)",
        "wide = Concat<axis = 0>(found, found) y = LogSoftmax(wide)",
        """n = Size(found) is_empty = Equal(n, zero) y = If(is_empty) <
            then_branch = t () => (r) { r = Neg(x) },
            else_branch = f () => (r) { r = Gather(found, zero) }
        >""",
    ],
)
def test_a_count_that_the_data_decides_may_be_zero_or_one(nodes, tmp_path):
    text = "g (float[3] x) => (y) { flags = Cast<to = 9>(x) found = Compress(x, flags) "
    model = parsed(text + nodes + "}", zero=0)
    ours = loaded(model, tmp_path, device="reference")
    for x in ([1, 2, 3], [0, 0, 0], [0, 5, 0], [4, 0, 6]):
        assert_agrees(ours, model, x=np.float32(x))


def test_a_fault_that_only_some_sizes_show_is_left_to_their_calls(tmp_path):
    text = """g (float[a] x, float[b] z) => (int64[?] y) {
        a = Size(x) b = Size(z) step = Sub(a, b) y = Range(b, a, step)
    }"""
    ours = loaded(parsed(text), tmp_path, device="reference")
    assert ours(floats(5), floats(2))["y"].tolist() == [2]
    with pytest.raises(ty.ArgumentError, match=r"Range node.*cannot be zero"):
        ours(floats(2), floats(2))


def test_an_input_of_no_declared_rank(tmp_path):
    model = parsed("g (float[] x) => (float[] y) { y = Transpose(x) }")
    ours = loaded(model, tmp_path)
    assert ours.inputs == {"x": "float32[...]"}
    for shape in [(2,), (2, 3), (1, 2, 3)]:
        assert_agrees(ours, model, x=floats(*shape))


def test_a_shape_may_depend_on_the_data(tmp_path):
    text = "g (int64[n] x) => (int64[?] y) <int64 zero = {0}, int64 one = {1}> {"
    ours = loaded(
        parsed(text + "n = ReduceMax<keepdims = 0>(x) y = Range(zero, n, one) }"), tmp_path
    )
    assert [ours([1, k])["y"].tolist() for k in (2, 4, 2)] == [[0, 1], [0, 1, 2, 3], [0, 1]]


@pytest.mark.parametrize("rank", ["n", ""])
def test_an_index_out_of_range_names_its_node(rank, tmp_path):
    text = f"g (int64[{rank}] ids) => (float[?, 4] y) {{"
    model = parsed(
        text + "[lookup] rows = Gather(table, ids) y = Relu(rows) }", table=floats(50, 4)
    )
    with pytest.raises(IndexError, match=r"in Gather node 'lookup'.*50"):
        loaded(model, tmp_path)(ids=[1, 50])


def test_an_index_out_of_range_is_raised_by_a_call_that_is_not_compiled(tmp_path):
    text = "g (int64[n] ids, int64[1] shape) => (float[?] y) {"
    model = parsed(text + "rows = Gather(table, ids) y = Reshape(rows, shape) }", table=floats(5))
    with pytest.raises(IndexError, match="in the Gather node"):
        loaded(model, tmp_path)(ids=np.int64([1, 5]), shape=[-1])


def test_writing_to_a_result_changes_neither_weights_nor_inputs(tmp_path):
    text = "g (float[n] x) => (float[n] y, float[200] z, float[n] x) {"
    ours = loaded(parsed(text + "y = Identity(x) z = Identity(w) }", w=floats(200)), tmp_path)
    for x in (ty.ones(3), np.ones(3, np.float32), ty.ones(0)):
        for result in ours(x).values():
            result += 1
        assert x.tolist() == [1] * len(x)
        np.testing.assert_array_equal(ours(x)["z"].numpy(), floats(200))


def test_the_callers_options_do_not_change_what_a_model_means(tmp_path):
    model = parsed("g (float[n] x) => (float[n] y) { y = HardSigmoid(x) }")
    with ty.options(promotion="strict", default_float=ty.float64, eager=True):
        assert_agrees(loaded(model, tmp_path), model, x=floats(5))


def test_a_model_runs_on_the_device_that_is_given(tmp_path):
    model = parsed("g (float[n] x) => (float[n] y) { y = Mul(x, w) }", w=floats(200))
    ours = loaded(model, tmp_path, device="reference")
    assert_agrees(ours, model, x=floats(200))
    assert str(ours(x=floats(1))["y"].device) == "reference"
    with pytest.raises(ty.DeviceError):
        loaded(model, tmp_path, device="abacus")


def test_a_model_is_a_function_like_any_other(tmp_path):
    weight = floats(20, 10)
    text = "g (float[n, 20] x) => (float[n, 10] y) { y = MatMul(x, w) }"
    ours, x = loaded(parsed(text, w=weight), tmp_path), floats(3, 20)
    slope = ty.grad(lambda x: ty.sum(ours(x)["y"]))(ty.asarray(x))
    np.testing.assert_allclose(slope.numpy(), np.tile(weight.sum(1), (3, 1)), atol=1e-5)
    rows = ty.InputInfo((ty.Dim("rows"), 20))
    ty.compile(lambda x: ours(x=x)["y"] + 1, args=[rows]).save(tmp_path / "saved")
    result = ty.Executable.load(tmp_path / "saved")(x)
    np.testing.assert_allclose(result.numpy(), x @ weight + 1, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 40])
def test_quantised_weights_stay_packed(rows, tmp_path):
    text = f"""g (float[{rows}, 512] x) => (float[{rows}, 512] y) {{
        codes = QuantizeLinear(x, step)
        rounded = DequantizeLinear(codes, step)
        weight = DequantizeLinear<axis = 1>(w, scales, zeros)
        y = MatMul(rounded, weight)
    }}"""
    codes = np.random.default_rng(0).integers(-127, 128, (512, 512), np.int8)
    scales, zeros = np.abs(floats(512)) / 4096, np.zeros(512, np.int8)
    model = parsed(text, w=codes, scales=scales, zeros=zeros, step=np.float32(0.02))
    ours = loaded(model, tmp_path)
    assert_agrees(ours, model, x=floats(rows, 512))
    assert "int8[512, 512]" in ty.explain(ours)
    assert f"float32[{codes.size}]" not in ty.explain(ours)


def test_the_message_without_the_extra_says_what_to_install():
    code = "import sys; sys.modules['onnx'] = None; import tarry.onnx"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "install Tarry with its `onnx` extra" in done.stderr


def test_load_takes_a_path():
    with pytest.raises(ty.DTypeError, match=r"backend\.prepare"):
        tarry.onnx.load(onnx.ModelProto())
