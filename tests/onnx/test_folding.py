import random

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tarry as ty
from tarry.onnx import backend
from tests.onnx.models import assert_agrees, floats, loaded, parsed


def random_arithmetic(draws):
    """Every output is a vector of three that is worked out from the shape of the input."""
    nodes, numbers, constants = [helper.make_node("Shape", ["x"], ["s"])], ["s"], []

    def apply(operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(*choices, dtype=np.int64):
        array = np.array(draws.choices(choices, k=3), dtype)
        constants.append(numpy_helper.from_array(array, f"c{len(constants)}"))
        return constants[-1].name

    def number():
        return draws.choice(numbers) if draws.random() < 0.7 else constant(*range(-4, 6))

    def truth():
        comparisons = ["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"]
        return apply(draws.choice(comparisons), number(), number())

    def scaled():
        factor = constant(2, 3, 0.5, -1.5, 0.7, 0.1, dtype=np.float32)
        value = apply(draws.choice(["Mul", "Div", "Add"]), apply("Cast", number(), to=1), factor)
        if draws.random() < 0.3:
            value = apply("Mul", value, factor)
        return apply("Cast", apply(draws.choice(["Floor", "Ceil", "Identity"]), value), to=7)

    steps = [
        lambda: apply(draws.choice(["Add", "Sub", "Mul", "Min", "Max"]), number(), number()),
        lambda: apply(draws.choice(["Neg", "Abs"]), number()),
        lambda: apply("Div", number(), constant(-3, -2, 2, 3)),
        lambda: apply("Mod", number(), constant(-3, 2, 3), fmod=draws.randrange(2)),
        lambda: apply("Gather", number(), constant(*range(-3, 3))),
        lambda: apply("Where", apply("Not", truth()), number(), number()),
        lambda: apply("Cast", apply(draws.choice(["And", "Or", "Xor"]), truth(), truth()), to=7),
        lambda: apply("Cast", apply("Cast", number(), to=draws.choice([6, 9])), to=7),
        lambda: apply("Add", apply(draws.choice(["ReduceProd", "ReduceMax"]), "s"), number()),
        scaled,
    ]
    for _ in range(4):
        numbers.append(draws.choice(steps)())
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["a", "b", "c"])]
    outputs = [helper.make_tensor_value_info(name, TensorProto.INT64, [3]) for name in numbers]
    graph = helper.make_graph(nodes, "g", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


@pytest.mark.parametrize("seed", range(40))
def test_arithmetic_on_sizes_agrees_with_onnxs_evaluator(seed):
    draws = random.Random(seed)
    model = random_arithmetic(draws)
    ours, theirs = backend.prepare(model, "reference"), ReferenceEvaluator(model)
    for _ in range(6):
        x = np.zeros(draws.choices([0, 1, 1, 2, 3, 5, 10, 30], k=3), np.float32)
        np.testing.assert_array_equal(ours.run(x), theirs.run(None, {"x": x}), strict=True)


@pytest.mark.parametrize(
    ("arithmetic", "traces"),
    [
        ("c = Equal(n, one) to = Where(c, three, n)", 0),
        ("less = Sub(n, three) half = Div(less, three) to = Abs(half)", 0),
        ("f = Cast<to = 1>(n) m = Mul(f, exact) r = Floor(m) to = Cast<to = 7>(r)", 0),
        # In float32, 10 * 0.7 rounds up to 7.
        ("f = Cast<to = 1>(n) m = Mul(f, inexact) r = Floor(m) to = Cast<to = 7>(r)", 5),
    ],
)
def test_a_size_stays_symbolic_wherever_that_is_exact(arithmetic, traces, tmp_path):
    text = f"""g (float[n] x) => (float[?] y)
    <int64[1] one = {{1}}, int64[1] three = {{3}},
     float exact = {{1.5}}, float inexact = {{0.7}}> {{
        n = Shape(x) {arithmetic} y = ConstantOfShape(to)
    }}"""
    model = parsed(text)
    ours = loaded(model, tmp_path, device="reference")
    before = ty.metrics()
    for length in (1, 2, 7, 10, 2, 10):
        assert_agrees(ours, model, x=floats(length))
    assert (ty.metrics() - before).traces == traces


@pytest.mark.parametrize(
    ("constants", "node", "expected"),
    [
        ("int32 a = {2147483647}, int32 b = {1}", "Add(a, b)", -(2**31)),
        ("int64 a = {-7}, int64 b = {2}", "Div(a, b)", -3),
        ("int64 a = {7}, int64 b = {0}", "Div(a, b)", 0),
        ("float a = {1}, float b = {0}", "Div(a, b)", np.inf),
        ("float a = {3e38}", "Add(a, a)", np.inf),
        ("float a = {16777216}, float b = {1}", "Add(a, b)", 16777216),
        ("float a = {1e30}", "Cast<to = 6>(a)", 2**31 - 1),
        ("float a = {nan}", "Equal(a, a)", False),
        ("float a = {-0.5}", "Ceil(a)", -0.0),
        ("int64[2] a = {4, 5}, int64[1] b = {-9}, int64[1] c = {-1}", "Slice(a, b, b, c, c)", [4]),
    ],
)
def test_folding_keeps_the_edge_cases(constants, node, expected, tmp_path):
    model = parsed(f"g () => (y) <{constants}> {{ y = {node} }}")
    result = loaded(model, tmp_path, device="reference")()["y"].numpy()
    assert result.tobytes() == np.array(expected, result.dtype).tobytes()
