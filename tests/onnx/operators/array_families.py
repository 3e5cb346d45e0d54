"""Random nodes of the operators that compute on elements, reduce them and move them."""

import numpy as np

from tests.onnx.operators.drawing import family, node
from tests.onnx.operators.nodes import fixed


@family()
def activation(d):
    operator, first, names = d.pick(
        ("LeakyRelu", 11, "alpha"),
        ("Elu", 11, "alpha"),
        ("Selu", 11, "alpha gamma"),
        ("Celu", 12, "alpha"),
        ("HardSigmoid", 11, "alpha beta"),
        ("ThresholdedRelu", 11, "alpha"),
        ("Shrink", 11, "bias lambd"),
        ("Swish", 24, "alpha"),
        ("HardSwish", 14, ""),
        ("Mish", 18, ""),
        ("Softplus", 11, ""),
        ("Softsign", 11, ""),
    )
    attributes = {name: d.pick(None, 0.3, 1.5) for name in names.split()}
    return node(operator, d.opset(first), d.floats(*d.shape(), low=-9, high=9), **attributes)


@family()
def division(d):
    dtype = d.pick(np.int8, np.int32, np.int64, np.float32)
    a = d.integers(d.n, d.m, low=-99, high=99, dtype=dtype)
    b = d.integers(d.m, dtype=dtype) * 2 + 1
    if d.pick(0, 1):
        return node("Div", d.opset(14), a, b)
    return node("Mod", d.opset(), a, b, fmod=1 if dtype is np.float32 else d.pick(0, 1))


@family()
def power(d):
    base = d.integers(d.n, d.m, low=1, high=5, dtype=d.pick(np.float32, np.int32, np.int64))
    dtype = d.pick(np.float32, np.float64, np.int64)
    each, one = d.integers(d.m, low=0, high=4, dtype=dtype), fixed(d.pick(2, [3], [[[2]]]), dtype)
    return node("Pow", d.opset(12), base, d.pick(each, one))


@family()
def clip(d):
    limits = [d.maybe(d.floats()) for _ in range(2)]
    return node("Clip", d.opset(), d.floats(*d.shape()), *limits)


@family()
def softmax(d):
    x = d.ties(*d.shape(2))
    operator = d.pick("Softmax", "LogSoftmax", "Hardmax")
    # The reference has only the newer meaning.
    opset = d.opset(13 if d.is_for_reference else 11)
    return node(operator, opset, x, axis=d.maybe(d.axis(x.ndim)))


@family()
def reduction(d):
    name = d.pick(
        "Sum", "Max", "Min", "Mean", "L1", "L2", "Prod", "SumSquare", "LogSum", "LogSumExp"
    )
    shape, opset, keepdims = d.shape(), d.opset(), d.maybe(d.pick(0, 1))
    x = d.floats(*shape, low=0.9, high=1.1)
    if name in ("Sum", "Max", "Min", "Mean", "L1") and d.pick(0, 1):
        x = d.integers(*shape, dtype=np.int32)
    axes = d.maybe(d.axes(x.ndim))
    if opset < (13 if name == "Sum" else 18):
        return node(f"Reduce{name}", opset, x, axes=axes, keepdims=keepdims)
    axes, noop = axes and fixed(axes), d.pick(0, 1)
    return node(f"Reduce{name}", opset, x, axes, keepdims=keepdims, noop_with_empty_axes=noop)


@family()
def search(d):
    x, opset = d.ties(*d.shape()), d.opset()
    last = d.pick(0, 1) if opset > 11 else None
    attributes = {"axis": d.axis(x.ndim), "keepdims": d.pick(0, 1), "select_last_index": last}
    return node(d.pick("ArgMax", "ArgMin"), opset, x, **attributes)


@family()
def running_sum(d):
    x = d.integers(*d.shape(), dtype=d.pick(np.float32, np.int32))
    axis = fixed(d.axis(x.ndim))
    return node("CumSum", d.opset(), x, axis, exclusive=d.pick(0, 1), reverse=d.pick(0, 1))


@family()
def top_k(d):
    x, k = d.ties(d.n, d.m), fixed([d.number(1, 2)])
    return node("TopK", d.opset(), x, k, axis=d.axis(2), largest=d.pick(0, 1), outputs=2)


@family()
def unique(d):
    x = d.integers(*d.pick((d.m, 2), (d.m, 1, 2), (d.m,)), low=0, high=2, dtype=np.float32)
    axis, is_sorted = d.maybe(0), d.pick(0, 1)
    return node("Unique", d.opset(), x, axis=axis, sorted=is_sorted, outputs=4)


@family()
def reshaping(d):
    x, opset = d.floats(d.n, 1, d.m, 4), d.opset()
    axes = {"Squeeze": [d.pick(1, -3)], "Unsqueeze": d.pick([0], [1, 5], [d.axis(5)])}
    operator = d.pick("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile")
    if operator in axes and opset < 13:
        return node(operator, opset, x, axes=axes[operator])
    if operator == "Flatten":
        return node(operator, opset, x, axis=d.number(-4, 4))
    if operator == "Transpose":
        return node(operator, opset, x, perm=d.maybe([axis % 4 for axis in d.axes(4, 4)]))
    arguments = axes | {
        "Reshape": d.pick([0, -1], [-1, 2], [0, 0, 0, 2, 2], [0, 2, -1, 2]),
        "Expand": d.pick([1], [3, 1, 1], [2, 1, 3, 1, 4]),
        "Tile": d.numbers(4, 1, 2),
    }
    return node(operator, opset, x, fixed(arguments[operator]))


@family()
def slicing(d):
    x = d.floats(*d.shape())
    axes = d.axes(x.ndim)
    steps = [d.pick(1, 1, 2, -1, -3) for _ in axes]
    # The reference gives nothing for a backward slice that starts before the front.
    least = [-1 if step < 0 and d.is_for_reference else -12 for step in steps]
    starts = [d.pick(0, d.number(each, 12)) for each in least]
    ends = [d.pick(d.number(-12, 12), 2**63 - 1 if step > 0 else -(2**63)) for step in steps]
    return node("Slice", d.opset(), x, *map(fixed, (starts, ends, axes, steps)))


@family()
def splitting(d):
    opset, axis = d.opset(), d.pick(1, -1)
    if d.pick(0, 1):
        x, count = (d.floats(d.n, d.m), 2) if opset >= 18 else (d.floats(d.n, 2 * d.m), None)
        return node("Split", opset, x, axis=axis, num_outputs=count, outputs=2)
    lengths = d.numbers(3, 0, 3)
    x = d.floats(d.n, sum(lengths))
    if opset < 13:
        return node("Split", opset, x, axis=axis, split=lengths, outputs=3)
    return node("Split", opset, x, fixed(lengths), axis=axis, outputs=3)


@family()
def padding(d):
    opset = d.opset()
    mode = d.pick("constant", "edge", "reflect", "wrap" if opset >= 19 else None)
    x, axes = d.floats(d.m, 6, d.m + 1), d.maybe(d.axes(3)) if opset >= 18 else None
    pads = d.numbers(2 * len(axes or x.shape), 0 if d.is_for_reference else -1, 3)
    value = d.maybe(d.floats())
    return node("Pad", opset, x, fixed(pads), value, axes and fixed(axes), mode=mode)


@family()
def centring(d):
    axes = d.axes(3)
    shape = fixed(d.numbers(len(axes), 1, 13))
    return node("CenterCropPad", d.opset(18), d.floats(d.n, d.m, 4), shape, axes=axes)


@family()
def blocks(d):
    if d.pick(0, 1):
        return node("SpaceToDepth", d.opset(), d.floats(d.n, 3, 2 * d.m, 4), blocksize=2)
    x = d.floats(d.n, 8, d.m, 3)
    return node("DepthToSpace", d.opset(), x, blocksize=2, mode=d.pick("DCR", "CRD"))


@family()
def gathering(d):
    x = d.floats(*d.shape(2))
    axis, opset = d.axis(x.ndim), d.opset(12)
    bounds = {"low": -x.shape[axis], "high": x.shape[axis] - 1}
    operator = d.pick("Gather", "GatherElements", "GatherND")
    if operator == "Gather":
        indices = d.pick(d.integers(d.m, 2, **bounds), d.integers(**bounds), fixed(d.pick(0, -1)))
        return node(operator, opset, x, indices, axis=axis)
    if operator == "GatherElements":
        shape = list(x.shape)
        shape[axis] = 3
        if not d.is_for_reference:
            shape = [d.pick(1, size) for size in shape]
        return node(operator, opset, x, d.integers(*shape, **bounds), axis=axis)
    batch = d.number(0, x.ndim - 1)
    sizes = x.shape[batch : d.number(batch + 1, x.ndim)]
    columns = [d.integers(*x.shape[:batch], 3, low=-size, high=size - 1) for size in sizes]
    return node(operator, opset, x, np.stack(columns, -1), batch_dims=batch)


def _scattering(d, opset, reduction):
    x = d.integers(d.m, d.n, 3, dtype=d.pick(np.float32, np.int32))
    rows = d.order(d.m, d.n, 2, axis=0)[:4] - d.pick(0, d.m)
    if reduction:
        rows = d.integers(d.m + 1, d.n, 2, low=-2, high=2)
    operator, shape = "ScatterElements", rows.shape
    if d.pick(0, 1):
        operator, rows, shape = "ScatterND", rows[:, 0, :1], (len(rows), d.n, 3)
    updates = d.integers(*shape, low=-3, high=3, dtype=x.dtype)
    return node(operator, opset, x, rows, updates, reduction=reduction)


@family()
def scattering(d):
    opset = d.opset()
    return _scattering(d, opset, d.pick(None, "add", "max", "min") if opset >= 18 else None)


@family(is_general=False)
def scattering_products(d):
    return _scattering(d, d.opset(16), "mul")


@family()
def selecting(d):
    x = d.ties(d.n, d.m)
    return d.pick(
        node("NonZero", 13, x),
        node("Compress", 11, x, d.flags(d.n), axis=d.pick(None, 0, -2)),
        node("Trilu", 14, x, d.maybe(d.integers(low=-4, high=4)), upper=d.pick(0, 1)),
        node("EyeLike", 11, x, k=d.number(-3, 3)),
        node("OneHot", 11, d.integers(d.n, d.m), fixed(6), d.floats(2), axis=d.axis(3)),
        node("ReverseSequence", 11, x, d.integers(d.n, low=1, high=d.m), batch_axis=0, time_axis=1),
    )


@family()
def ranges(d):
    dtype = d.pick(np.int32, np.int64, np.float32)
    step = d.pick(1, 3, -2) * (0.75 if dtype is np.float32 else 1)
    return node("Range", 11, *[fixed(each, dtype) for each in (*d.numbers(2, -9, 9), step)])


@family()
def products(d):
    flips = {"transA": d.pick(0, 1), "transB": d.pick(0, 1)}
    a = d.floats(*(d.n, d.m)[:: 1 - 2 * flips["transA"]])
    b = d.floats(*(d.m, 4)[:: 1 - 2 * flips["transB"]])
    c = d.maybe(d.floats(*d.pick((), (4,), (d.n, 1), (d.n, 4))))
    equation = d.pick("bij,bjk->bik", "...ij, ...jk", "bij,bjk->k", "aij,bjk -> baki")
    stacks = d.floats(d.n, 3, d.m), d.floats(d.n, d.m, 2)
    return d.pick(
        node("Gemm", d.opset(), a, b, c, alpha=d.maybe(0.5), beta=d.pick(None, 0.0, 2.0), **flips),
        node("MatMul", d.opset(), stacks[0], d.pick(stacks[1], d.floats(d.m), d.floats(d.m, 5))),
        node("Einsum", 12, *stacks, equation=equation),
    )


@family()
def fourier(d):
    parts, inverse, opset = d.pick(1, 2), d.pick(0, 1), d.opset(17)
    x, length, axis = d.floats(d.n, d.m, 6, parts), d.maybe(fixed(d.number(3, 9))), d.pick(1, 2, -2)
    attributes = {"inverse": inverse, "onesided": d.pick(0, int(parts == 1 + inverse))}
    if inverse and attributes["onesided"] and not d.is_for_reference:
        length = None  # ONNX Runtime does not cut a half spectrum down to a shorter length.
    if opset < 20:
        return node("DFT", opset, x, length, axis=d.maybe(axis), **attributes)
    return node("DFT", opset, x, length, d.maybe(fixed(axis)), **attributes)


@family()
def spectra(d):
    size, window = d.number(4, 8), d.pick("HannWindow", "HammingWindow", "BlackmanWindow")
    signal, step, weights = d.floats(d.n, 3 * d.m, 1), fixed(d.number(1, 4)), d.floats(size)
    edges = fixed(d.pick(0, 300), np.float32), fixed(d.pick(2000, 3500), np.float32)
    return d.pick(
        node("STFT", 17, signal, step, d.maybe(weights), fixed(size), onesided=d.pick(0, 1)),
        node(window, 17, fixed(size), periodic=d.pick(0, 1)),
        node("MelWeightMatrix", 17, fixed(size), fixed(d.pick(16, 64)), fixed(8000), *edges),
    )
