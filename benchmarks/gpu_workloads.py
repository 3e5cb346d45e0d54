"""The array programs at sizes that fill a GPU, and at sizes that an emulator gets through."""

from benchmarks import applications, workloads
from benchmarks.applications import Input, Workload

_PROGRAMS = applications.WORKLOADS | {
    "matmul_bf16": Workload(workloads.matmul, [Input((), "bfloat16", low=-1)] * 2, "bfloat16"),
    "one_token_linear": Workload(applications.linear, [Input(()), Input((), low=-1)]),
}

# The shapes of each program's inputs. Most large ones move 256 MB or more, which is five times an
# H100's L2 cache. Small ones are large enough for vectors, and leave tails.
_SHAPES = {
    "bias_gelu": ([(8192, 4096), (4096,)], [(35, 520), (520,)]),
    "haversine": ([(8_000_000,)] * 4, [(16_390,)] * 4),
    "adam_step": ([(16_000_000,)] * 4, [(16_388,)] * 4),
    "softmax": ([(32768, 1024)], [(67, 260)]),
    "layer_norm": ([(8192, 4096), (4096,), (4096,)], [(9, 2056), (2056,), (2056,)]),
    "column_zscore": ([(65536, 512)], [(600, 36)]),
    "add_transposed": ([(6144, 6144)] * 2, [(134, 134)] * 2),
    "stencil": ([(6146, 6146)], [(131, 134)]),
    "nearest_centre": ([(100_000, 16), (64, 16)], [(70, 16), (33, 16)]),
    "nbody": ([(4096, 3), (4096,)], [(131, 3), (131,)]),
    "matmul": ([(4096, 4096)] * 2, [(40, 40)] * 2),
    "mlp": (
        [(4096, 1024), (1024, 4096), (4096,), (4096, 1024)],
        [(18, 24), (24, 40), (40,), (40, 24)],
    ),
    "attention": ([(32, 1024, 64)] * 3, [(2, 20, 16)] * 3),
    "rgb_to_grey": ([(24, 1080, 1920, 3)], [(2, 72, 120, 3)]),
    "normalise_images": ([(256, 224, 224, 3), (3,), (3,)], [(2, 56, 60, 3), (3,), (3,)]),
    "rms_norm_bf16": ([(12288, 4096), (4096,)], [(17, 1032), (1032,)]),
    "bucket_ids_int32": ([(32_000_000,)] * 2, [(16_389,)] * 2),
    "lstm_cell_small": ([(32, 1024), (32, 256)], [(3, 144), (3, 36)]),
    "softmax_large": ([(800, 50_257)], [(2, 20_011)]),
    "squared_error_large": ([(40_000_000,)] * 2, [(70_001,)] * 2),
    "channel_moments": ([(3, 20_000_000)], [(3, 20_000)]),
    "embedding_bag": ([(250_000, 256), (8192, 32)], [(50, 132), (33, 5)]),
    "row_cdf": ([(8192, 4096)], [(17, 1028)]),
    "top_scores": ([(4096, 2000)], [(3, 100)]),
    "periodic_heat": ([(4096, 4096)], [(125, 134)]),
    "covariance_f64": ([(65536, 512)], [(130, 20)]),
    "skinny_linear": ([(8, 8192), (8192, 8192)], [(8, 136), (20, 136)]),
    "batched_scores": ([(8192, 49, 32)] * 2, [(3, 19, 16)] * 2),
    "matmul_bf16": ([(4096, 4096)] * 2, [(40, 40)] * 2),
    "one_token_linear": ([(1, 8192), (8192, 8192)], [(1, 520), (37, 520)]),
}

# One pass over their inputs and results is all that they need, and those do not fit in the cache.
MEMORY_BOUND = (
    *("bias_gelu", "adam_step", "softmax", "layer_norm", "add_transposed", "stencil"),
    *("rgb_to_grey", "normalise_images", "rms_norm_bf16", "bucket_ids_int32"),
    *("squared_error_large", "row_cdf", "periodic_heat", "one_token_linear"),
)


def _resized(name: str, shapes: list[tuple[int, ...]]) -> Workload:
    workload = _PROGRAMS[name]
    arguments = [x._replace(shape=s) for x, s in zip(workload.arguments, shapes, strict=True)]
    if workload.program is applications.embedding_bag:
        arguments[1] = arguments[1]._replace(high=shapes[0][0])
    return workload._replace(arguments=arguments, multiply_adds=0)


LARGE = {name: _resized(name, large) for name, (large, _) in _SHAPES.items()}
SMALL = {name: _resized(name, small) for name, (_, small) in _SHAPES.items()}
