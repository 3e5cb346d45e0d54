import re
from pathlib import Path

import pytest
from onnx import defs

import tarry as ty
from tarry.onnx.graph import Node
from tarry.onnx.survey import gaps_of
from tests.onnx.models import loaded, parsed


def test_one_error_lists_everything_that_is_missing(tmp_path):
    text = """g (float[4, 4] x, int64[2] pads) => (float[4] y, float[4] z) <bool yes = {1}> {
        [first] a = local.Mystery(x)
        b = local.Mystery(a)
        c = Relu<sharpness = 2>(b)
        d = Pad<mode = "mirror">(c, pads)
        [odd] e = Softmax<axis = 1.5>(d)
        y = If(yes) <
            then_branch = t () => (float[4] r) { r = local.Twice(e) },
            else_branch = f () => (float[4] r) { r = StringNormalizer(e) }
        >
        narrow = Cast<to = 18>(x)
        z = Cast<to = 1>(narrow)
        unused = local.Unneeded(x)
    }
    <domain: "local", opset_import: ["" : 21]>
    Twice (x) => (y) { y = Doubling(x) }
    """
    with pytest.raises(ty.ModelError) as caught:
        loaded(parsed(text), tmp_path)
    assert [line.strip() for line in caught.value.message.splitlines()[1:]] == [
        "Cast with the element type FLOAT8E4M3FNUZ: the Cast node that makes 'narrow'",
        "Pad with mode='mirror': the Pad node that makes 'd'",
        "Relu with the attribute 'sharpness': the Relu node that makes 'c'",
        "Softmax with an attribute 'axis' that is not of the type INT: Softmax node 'odd'",
        "the operator Doubling: the Doubling node that makes 'y'",
        "the operator StringNormalizer: the StringNormalizer node that makes 'r'",
        "the operator local.Mystery: local.Mystery node 'first' and 1 more",
    ]


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        ("ReduceSum<axes = [0]>(x)", 13, "ReduceSum with the attribute 'axes'"),
        ("Shape<start = 1>(x)", 13, "Shape with the attribute 'start'"),
        ("Gelu(x)", 13, "Gelu in opset 13, which does not have it"),
        ("Relu(x)", 999, "opset 999"),
    ],
)
def test_k19_what_another_opset_has_is_refused(node, opset, message, tmp_path):
    with pytest.raises(ty.ModelError, match=message):
        loaded(parsed(f"g (float[2] x) => (float[2] y) {{ y = {node} }}", opset), tmp_path)


def test_a_type_that_tarry_lacks_is_named(tmp_path):
    with pytest.raises(ty.ModelError, match="the element type STRING: input 'x'"):
        loaded(parsed("g (string[2] x) => (string[2] y) { y = Identity(x) }"), tmp_path)


def operators_by_support():
    """Those of the standard domain that work in every opset from 11 on, and the others."""
    implemented, refused = [], []
    for name in sorted({each.name for each in defs.get_all_schemas() if not each.domain}):
        opsets = [k for k in range(11, defs.onnx_opset_version() + 1) if defs.has(name, k)]
        current = [k for k in opsets if not defs.get_schema(name, k).deprecated] or opsets
        gaps = [gaps_of(Node("", name, "", "", [], [], {}, k), {}, {}) for k in current]
        (refused if any(gaps) else implemented).append(name)
    return implemented, refused


def test_the_manual_lists_the_operators_that_are_implemented_and_those_that_are_not():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    sections = dict(re.findall(r"^### (.+)\n\n((?:.+\n)+)", page, re.MULTILINE))
    listed = {title: re.findall(r"\w+", names) for title, names in sections.items()}
    assert [listed["Implemented"], listed["Refused"]] == list(operators_by_support())


def test_a_constant_of_such_a_type_cannot_be_an_output(tmp_path):
    with pytest.raises(ty.ModelError, match="the element type STRING: output 'y'"):
        loaded(parsed('g () => (y) { y = Constant<value_string = "text">() }'), tmp_path)
