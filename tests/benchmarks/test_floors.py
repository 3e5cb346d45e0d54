import numpy as np
import pytest

from benchmarks import floors


@pytest.mark.parametrize("probe", [x for x in floors.PROBES if x.kind != "read"], ids=str)
def test_a_probe_moves_exactly_the_bytes_that_it_is_credited_with(probe):
    size = 2 * floors.PAGE
    source, destination = floors.pages(size), floors.pages(2 * size)
    source[:] = np.random.default_rng(0).integers(1, 256, size)
    floors.Loop(floors._traffic(probe, 32))(source.ctypes.data, destination.ctypes.data, size, 2)
    expected = source if probe.kind == "copy" else np.ones(size // 8, np.int64).view(np.uint8)
    assert np.array_equal(destination[:size], expected)
    assert not destination[size:].any()


def test_the_arithmetic_probe_takes_every_step():
    source, destination = (floors.pages(floors.PAGE).view(np.float32) for _ in range(2))
    source[:] = 2
    loop = floors.Loop(floors._arithmetic("float", lanes=8, chains=12))
    loop(source.ctypes.data, destination.ctypes.data, 0, 100)
    assert destination[:8].tolist() == [2 + 100 * 2 * 2] * 8


@pytest.mark.parametrize(
    ("read", "written", "seconds"), [(8, 8, 4), (10, 0, 5), (12, 4, 6), (4, 7, 5)]
)
def test_bytes_that_are_not_copied_are_read_or_written(read, written, seconds):
    assert floors.memory_seconds(read, written, {"copy": 4, "read": 2, "write": 1}) == seconds
