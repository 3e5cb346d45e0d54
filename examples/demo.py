"""Time one fused array program against NumPy, then generate text with a small language model."""

import statistics
import subprocess
import sys
import sysconfig
import time
import timeit
from pathlib import Path

import numpy as np

import tarry as ty

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in three sentences why the sky is blue."


def layer_norm(xp, x, weight, bias):
    """Ordinary array code: `xp` is NumPy or Tarry."""
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    variance = xp.mean(centred * centred, axis=-1, keepdims=True)
    return centred / xp.sqrt(variance + 1e-5) * weight + bias


def milliseconds(function):
    return 1e3 * statistics.median(timeit.repeat(function, number=1, repeat=25))


def time_a_fused_program():
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in [(4096, 1024), 1024, 1024]]
    tensors = [ty.asarray(array) for array in arrays]

    def with_tarry():
        # Tarry only records these operations. Reading the result fuses and runs them.
        return layer_norm(ty, *tensors).numpy()

    before, start = ty.metrics(), time.perf_counter()
    result = with_tarry()
    first_call, work = 1e3 * (time.perf_counter() - start), ty.metrics() - before
    expected = layer_norm(np, *arrays)
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)

    theirs, ours = milliseconds(lambda: layer_norm(np, *arrays)), milliseconds(with_tarry)
    print("A hand-written layer norm on 4096 x 1024 float32 values\n")
    print(f"  NumPy  {theirs:6.1f} ms")
    print(f"  Tarry  {ours:6.1f} ms, {theirs / ours:.1f} times as fast\n")
    print(f"  kernels per call: {work.kernels_run}")
    print(f"  first call, with start-up and any compiling: {first_call:.0f} ms")
    print(f"  largest difference from NumPy: {np.abs(result - expected).max():.1e}")


def generate_text():
    print(f'\n$ tarry generate {MODEL} "{PROMPT}" --max-tokens 120\n', flush=True)
    tarry = Path(sysconfig.get_path("scripts"), "tarry")
    return subprocess.call([tarry, "generate", MODEL, PROMPT, "--max-tokens", "120"])


if __name__ == "__main__":
    time_a_fused_program()
    sys.exit(generate_text())
