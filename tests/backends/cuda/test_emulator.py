"""The emulator computes what CUDA's manuals say, and catches each fault that it claims to."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import tarry as ty
from tests.support.gpu import building, emulator, nvrtc
from tests.support.gpu.emulator import GpuError, Memory
from tests.support.gpu.machine import needs_emulator

THREADS, BLOCKS = 64, 2
X = np.arange(THREADS * BLOCKS, dtype=np.int32) ** 2 % 101
LANES, ROWS = X.reshape(-1, 32), X.reshape(BLOCKS, THREADS)


def source_of(body):
    return f"""extern "C" __global__ void __launch_bounds__(256) kernel(int* x, int* y, double z) {{
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t; struct alignas(16) V {{ int e[4]; }};
    {body}
}}"""


def run(body, x=X, is_reversed=False, grid=(BLOCKS, 1, 1), block=(THREADS, 1, 1), shared=256):
    memories = [Memory.holding(x), Memory.allocate(x.nbytes)]
    words = emulator.pack([*memories, 2.5])
    emulator.launch(source_of(body), grid, block, words, memories, shared, is_reversed)
    return memories[1].read(np.int32)


def each_lane(values):
    return np.repeat(values, X.size // len(values))


RIGHT = {
    "y[i] = x[i] * z;": (X * 2.5).astype(int),
    "if (t % 4 == 0) *(V*)(y + i) = *(V*)(x + i);": X,
    "static const int table[3] = {7, 8, 9}; const int* p = table; y[i] = p[t % 3];": np.tile(
        np.arange(THREADS) % 3 + 7, BLOCKS
    ),
    "__shared__ int s[64]; s[t] = x[i]; __syncthreads(); y[i] = s[63 - t];": ROWS[:, ::-1],
    "extern __shared__ int s[]; s[t] = x[i]; __syncthreads(); y[i] = s[t ^ 31];": LANES[:, ::-1],
    "__shared__ int s; s = 5; y[i] = s;": each_lane([5]),
    "int v = x[i]; for (int d = 1; d < 32; d *= 2) v += __shfl_xor_sync(~0u, v, d); y[i] = v;": (
        each_lane(LANES.sum(1))
    ),
    "y[i] = __shfl_sync(~0u, 0.5 * x[i], 11, 8) * 2;": each_lane(X[3::8]),
    "y[i] = __shfl_up_sync(~0u, x[i], 3);": np.hstack([LANES[:, :3], LANES[:, :-3]]),
    "y[i] = t & 16 ? __shfl_sync(~0u << 16, x[i], 16) : __shfl_sync(0xffff, x[i], 0);": each_lane(
        X[::16]
    ),
    "y[i] = __popc(__ballot_sync(~0u, x[i] & 1));": each_lane((LANES & 1).sum(1)),
    "__shared__ int s; if (!t) s = 0; __syncthreads(); atomicAdd(&s, x[i]); __syncthreads();"
    "y[i] = s;": each_lane(ROWS.sum(1)),
}

WRONG = {
    "y[i] = x[i + 1];": "out of bounds: read",
    "y[i - 1] = 0;": "out of bounds: write",
    "y[i] = x[i + (1LL << 40)];": "out of bounds",
    "__shared__ int s[64]; int* p = s; p[t + 1] = 0;": "out of bounds",
    "extern __shared__ int s[]; s[t + 1] = 0;": "out of bounds",
    "int a[4] = {}; y[i] = a[t];": "out of bounds",
    "V v = *(V*)(x + 2); y[i] = v.e[0];": "misaligned",
    "struct __align__(8) P { int e[2]; }; if (!i) *(P*)(y + 1) = *(P*)x;": "misaligned",
    "if (!i) *(V*)(y + 2) = V{t, t, t, t};": "misaligned",
    "y[i] += 1;": "uninitialised device",
    "if (i) y[i] = 1;": "never written",
    "__shared__ int s[64]; if (i < 64) s[t] = 1; y[i] = s[t];": "uninitialised shared",
    "if (t < 32) __syncthreads();": "divergent barrier",
    "if (t < 32) __syncthreads(); else __syncthreads();": "divergent barrier",
    "if (t & 1) y[i] = __shfl_xor_sync(~0u, t, 2); __syncthreads();": "divergent warp",
    "y[i] = __shfl_sync(1, t, 0);": "leaves out its caller",
    "if (t & 1) return; y[i] = __shfl_xor_sync(~0u, t, 1);": "absent lane",
    "__shared__ int s[64]; s[t] = 0; __syncthreads(); s[t] = 1; y[i] = s[63 - t];": "data race",
    "x[i] = -1; __ballot_sync(~0u, 1); y[i] = x[i ^ 1];": "data race",
    "y[t] = blockIdx.x;": "data race",
    "y[i] = x[i ^ 64]; __syncthreads(); x[i] = -1;": "data race",
    "y[i] = i * 0x2000000;": "signed overflow",
    "y[i] = 1 / t;": "division by zero",
    "y[i] = 1u << t;": "shift out of range",
    "y[i] = z * 1e9;": "out of an integer's range",
}

CONVERSIONS = {
    np.float16: 'unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(((float*)x)[i]));'
    'asm("{ cvt.f32.f16 %0, %1; }" : "=f"(((float*)y)[i]) : "h"(h));',
    ml_dtypes.bfloat16: 'asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(((unsigned*)y)[i]) : '
    '"f"(__uint_as_float(x[i])), "f"(0.0f));',
}
TICKETS = "y[i] = atomicAdd(x, 1);"


@pytest.fixture(scope="module", autouse=True)
def _compiled_together():
    building.load(map(source_of, [*RIGHT, *WRONG, *CONVERSIONS.values(), TICKETS]))


@pytest.mark.parametrize("is_reversed", [False, True])
def test_right_kernels_give_what_the_manual_says(is_reversed):
    for body, expected in RIGHT.items():
        np.testing.assert_array_equal(run(body, X, is_reversed), expected.ravel(), body)


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("body", WRONG)
def test_a_fault_is_caught_in_either_order(body, is_reversed, monkeypatch):
    monkeypatch.setattr(building, "line_of", lambda *_: 0)
    with pytest.raises(GpuError, match=WRONG[body]):
        run(body, X, is_reversed)
    np.testing.assert_array_equal(run("y[i] = x[i] * z;"), (X * 2.5).astype(int))


def test_a_fault_names_its_line_and_thread():
    with pytest.raises(GpuError, match=r"thread 63 of block 1(.|\n)*:4: y\[i\] = x\[i \+ 1\];"):
        run("y[i] = 0;\ny[i] = x[i + 1];")


def test_static_shared_memory_may_be_the_first_statement():
    source = """extern "C" __global__ void kernel(int* y) { __shared__ struct { int e[2]; } s;
        s.e[threadIdx.x] = threadIdx.x; __syncthreads(); y[threadIdx.x] = s.e[!threadIdx.x]; }"""
    y = Memory.allocate(8)
    emulator.launch(source, (1, 1, 1), (2, 1, 1), emulator.pack([y]), [y])
    assert y.read(np.int32).tolist() == [1, 0]


def test_the_two_orders_are_opposite():
    np.testing.assert_array_equal(run(TICKETS), np.arange(X.size))
    np.testing.assert_array_equal(run(TICKETS, is_reversed=True), np.arange(X.size)[::-1])


@pytest.mark.parametrize(
    "shape",
    [
        {"grid": (0, 1, 1)},
        {"grid": (1, 65536, 1)},
        {"block": (1, 1, 65)},
        {"block": (512, 1, 1)},
        {"shared": (48 << 10) - 255},
    ],
    ids=str,
)
def test_a_launch_past_the_limits_is_refused(shape):
    with pytest.raises(GpuError, match="launch limit"):
        run("__shared__ int s[64]; s[t] = x[i]; __syncthreads(); y[i] = s[63 - t];", **shape)


@pytest.mark.parametrize("dtype", CONVERSIONS)
def test_inline_ptx_rounds_as_numpy_does(dtype):
    exact = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)
    tie = 1 << (22 - ml_dtypes.finfo(dtype).nmant)
    bits = np.concatenate([exact.view(np.uint32) + k for k in (0, tie - 1, tie, tie + 1)])
    found = run(CONVERSIONS[dtype], bits, grid=(bits.size // THREADS, 1, 1)).view(np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found, bits.view(np.float32).astype(dtype).astype(np.float32))


def test_nvrtc_accepts_the_same_dialect_and_no_other():
    nvrtc.check([source_of("".join(f"{{{body}}}" for body in [*RIGHT, *CONVERSIONS.values()]))])
    with pytest.raises(ty.TarryError, match="NVRTC could not compile"):
        nvrtc.check([source_of("ptx::cvt_f32_f16(*(float*)y, 0);")])


@needs_emulator
@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("__syncthreads();", "", "uninitialised shared|data race"),
        (" < ", " <= ", "uninitialised|bounds"),
    ],
)
def test_a_generated_kernel_that_is_damaged_fails(right, wrong, fault, gpu):
    x = ty.asarray(np.ones((3, 1001), np.float32), device="cuda")
    assert ty.sum(x, axis=1).tolist() == [1001] * 3
    (launch,) = gpu.launches
    assert right in launch.source
    damaged = SimpleNamespace(
        **vars(launch.module) | {"source": launch.source.replace(right, wrong)}
    )
    with pytest.raises(GpuError, match=fault):
        launch._replace(module=damaged)()
