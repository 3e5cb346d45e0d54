import numpy as np
import pytest

import tarry as ty
from tarry import nn
from tarry.transforms import stablehlo

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("on_xla")]

N = ty.Dim("n", min=2)
ROWS = ty.InputInfo((N, 4), ty.float32)


def run_exported(executable, *arguments):
    import jax

    exported = stablehlo.exported(executable._declaration, executable._current())
    assert exported.mlir_module().count("stablehlo.") == executable.stablehlo().count("stablehlo.")
    with jax.enable_x64(True):
        return [np.asarray(each) for each in exported.call(*arguments)]


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_explain_shows_stablehlo_and_runs_nothing(device):
    x, before = ty.tanh(ty.ones((2, 3), device=device)), ty.metrics()
    assert "stablehlo.tanh" in ty.explain(x, stage="stablehlo")
    assert (ty.metrics() - before).programs_run == 0


def test_one_module_serves_every_size():
    with ty.options(device="reference"):
        layer = nn.Linear(4, 3)

        def function(x):
            y = ty.softmax(layer(x) * x.shape[0] ** -0.5, axis=0)
            attended = nn.scaled_dot_product_attention(*[x[None, None]] * 3, causal=True)
            joined = ty.concat([x[1:], x[::-2]])
            return (
                y.T,
                attended,
                ty.cumulative_sum(joined, axis=0),
                ty.sort(x[:, 0]),
                x[y.argmax(0)],
            )

        executable = ty.compile(function, args=[ROWS])
        assert "tensor<?x4xf32>" in executable.stablehlo()
        for rows in (2, 7):
            x = np.random.default_rng(rows).normal(size=(rows, 4)).astype(np.float32)
            for ours, theirs in zip(run_exported(executable, x), executable(x), strict=True):
                np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-5, atol=1e-6, strict=True)


def test_int_arguments_and_writes_of_a_loaded_executable(tmp_path):
    def put(cache, position):
        cache[position] += position
        return cache.sum()

    arguments = [ty.InputInfo((4, 2), ty.int64), ty.Dim("position", max=3)]
    ty.compile(put, args=arguments).save(tmp_path / "put.safetensors")
    executable = ty.Executable.load(tmp_path / "put.safetensors", device="reference")
    total, cache = run_exported(executable, np.ones((4, 2), np.int64), np.int64(2))
    assert (total, cache[:, 0].tolist()) == (12, [1, 1, 3, 1])


def test_what_a_module_cannot_hold_is_refused():
    state = ty.zeros(4)

    def accumulate(x):
        state[...] += x.sum(0)

    for function, arguments, message in [
        (lambda x: ty.fft.rfft(x), [ROWS], "runs on the host"),
        (lambda x: x[x > 0], [ROWS], "runs on the host"),
        (accumulate, [ROWS], "pass that tensor as an argument"),
        (lambda count: ty.ones(count), [ty.Dim("count")], "depends on an int argument"),
    ]:
        with pytest.raises(ty.TraceError, match=message):
            ty.compile(function, args=arguments).stablehlo()
