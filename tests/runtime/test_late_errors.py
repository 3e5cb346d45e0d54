import numpy as np
import pytest

from tarry.core.buffer import Buffer
from tarry.core.device import REFERENCE
from tarry.core.dtypes import int64
from tarry.core.errors import IndexingError
from tarry.core.sizes import Symbol
from tarry.core.source import here
from tarry.ir import build
from tarry.ir.graph import Graph
from tarry.runtime.evaluate import evaluate
from tarry.runtime.outline import Job
from tarry.runtime.programs import Prepared, prepare
from tests.support.nodes import apply, data, read


def take(indices, source=None):
    checked = build.check_index(indices, 3, 0)
    checked.source = source
    return build.gather(data([10, 20, 30]), [checked], (0,))


@pytest.mark.parametrize(("indices", "named"), [([0, 3], 3), ([-4, 2], -4), (7, 7), ([[9]], 9)])
def test_names_the_index_and_the_size(indices, named):
    with pytest.raises(IndexingError, match=f"index {named} is out .* axis 0 with size 3"):
        read(take(data(indices)))


@pytest.mark.parametrize("indices", [[-3, 2], [], 2])
def test_indices_in_range_pass(indices):
    assert read(take(data(indices, int64))).shape == np.shape(indices)


def test_a_cached_program_names_this_calls_line():
    first = here()
    second = here()
    for source in (first, second):
        with pytest.raises(IndexError) as caught:
            read(take(data([5]), source))
        assert caught.value.source is source


def test_reaches_exactly_the_dependents():
    bad, good = take(data([5])), take(data([1]))
    both = apply("add", bad, good)
    evaluate([good, both], REFERENCE)
    assert read(good).item() == 20
    later, unrelated = apply("negate", both), apply("negate", good)
    evaluate([later, unrelated], REFERENCE)
    assert read(unrelated).item() == -20
    for node in (bad, both, later):
        with pytest.raises(IndexError, match="index 5"):
            read(node)


def test_the_first_failure_is_the_one_reported():
    with pytest.raises(IndexError, match="index 5"):
        read(take(take(data([5]))))


def test_a_shared_buffer_does_not_spread_the_error():
    class Aliasing:
        def run(self, inputs, scalars, sizes, timings):
            return [inputs[0]] * 4

    indices = build.parameter(0, (), int64)
    graph = Graph.of([build.check_index(indices, 3, 0), indices])
    buffer = Buffer.copy_of(np.asarray(5), int64)
    checked, plain = Prepared(Job(graph, REFERENCE, frozenset(), True), Aliasing()).run(
        [buffer], [], {}
    )
    assert isinstance(checked.error, IndexError)
    assert plain.error is buffer.error is None


def test_a_symbolic_extent():
    n = Symbol("n")
    graph = Graph.of([build.check_index(build.parameter(0, (2,), int64), n, 1)])
    program, indices = prepare(graph, REFERENCE), Buffer.copy_of(np.array([0, 4]), int64)
    assert program.run([indices], [], {n: 5})[0].error is None
    assert "axis 1 with size 4" in program.run([indices], [], {n: 4})[0].error.message
