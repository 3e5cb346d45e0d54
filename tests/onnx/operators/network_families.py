"""Random nodes of the operators that networks are made of."""

import math

import numpy as np

from tests.onnx.operators.drawing import family, node
from tests.onnx.operators.nodes import fixed


def _placement(d, rank, has_dilations=True):
    window = d.numbers(rank, 1, 3)
    attributes = {"kernel_shape": window, "strides": d.maybe(d.numbers(rank, 1, 3))}
    auto_pad = d.pick(None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad:
        # The oracles differ over the padding of a window that is shorter than its stride.
        strides = attributes["strides"] and list(map(min, attributes["strides"], window))
        return attributes | {"auto_pad": auto_pad, "strides": strides}
    attributes["pads"] = [d.number(0, taps - 1) for taps in window * 2]
    return attributes | {"dilations": d.maybe(d.numbers(rank, 1, 2)) if has_dilations else None}


def _space(d, most=3):
    return [d.m, 6, 5][: d.number(1, most)]


@family()
def convolution(d):
    space, group = _space(d), d.pick(1, 2)
    placement = _placement(d, len(space))
    x, weight = d.floats(d.n, 2 * group, *space), d.floats(4, 2, *placement["kernel_shape"])
    return node("Conv", d.opset(), x, weight, d.maybe(d.floats(4)), group=group, **placement)


@family()
def transposed_convolution(d):
    space, group = _space(d, 2), 1 if d.is_for_reference else d.pick(1, 2)
    placement = _placement(d, len(space))
    extra = [d.number(0, stride - 1) for stride in placement["strides"] or [1] * len(space)]
    x, weight = d.floats(d.n, 2, *space), d.floats(2, 3, *placement["kernel_shape"])
    attributes = {"group": group, "output_padding": d.maybe(extra), **placement}
    return node("ConvTranspose", d.opset(), x, weight, d.maybe(d.floats(3 * group)), **attributes)


@family("onnxruntime")
def transposed_convolution_to_a_shape(d):
    x, weight, shape = d.floats(d.n, 2, 4, 5), d.floats(2, 3, 3, 3), d.numbers(2, 7, 10)
    attributes = {"auto_pad": d.pick(None, "SAME_UPPER", "SAME_LOWER"), "output_shape": shape}
    return node("ConvTranspose", d.opset(), x, weight, d.floats(3), strides=[2, 2], **attributes)


@family()
def deformable_convolution(d):
    group, shared, stride = d.pick(1, 2), d.pick(1, 2), d.pick(1, 2)
    places = ((d.m - 1) // stride + 1, 2)
    x, weight = d.floats(d.n, 4, d.m, 4), d.floats(2, 4 // group, 2, 3)
    offsets, mask = d.floats(d.n, shared * 12, *places), d.floats(d.n, shared * 6, *places)
    attributes = {"group": group, "offset_group": shared, "strides": [stride, 1]}
    inputs = x, weight, offsets, d.maybe(d.floats(2)), d.maybe(mask)
    return node("DeformConv", d.opset(19), *inputs, pads=[1, 0, 0, 0], **attributes)


@family()
def columns_to_image(d):
    space, window = d.numbers(2, 5, 7), d.numbers(2, 1, 3)
    strides, dilations, pads = d.numbers(2, 1, 2), d.numbers(2, 1, 2), d.numbers(4, 0, 1)
    places = [
        (space[k] + pads[k] + pads[k + 2] - dilations[k] * (window[k] - 1) - 1) // strides[k] + 1
        for k in range(2)
    ]
    x = d.floats(d.n, 2 * math.prod(window), math.prod(places))
    attributes = {"strides": strides, "dilations": dilations, "pads": pads}
    return node("Col2Im", 18, x, fixed(space), fixed(window), **attributes)


@family()
def pooling(d):
    # The reference's MaxPool misreads padding when every stride is 1.
    operator = d.pick("AveragePool", "LpPool", *["MaxPool"] * (not d.is_for_reference))
    opset, space = d.opset(), _space(d)
    attributes = _placement(d, len(space), operator == "MaxPool" or opset >= 19)
    # The reference shifts the windows when one hangs over the end.
    if "pads" in attributes and (operator != "LpPool" or opset >= 18) and not d.is_for_reference:
        attributes["ceil_mode"] = d.pick(0, 1)
    if operator == "AveragePool":
        attributes["count_include_pad"] = d.pick(0, 1)
    if operator == "LpPool":
        attributes["p"] = d.number(1, 3)
    return node(operator, opset, d.floats(d.n, 2, *space), **attributes)


@family("onnxruntime")
def pooling_with_indices(d):
    space = _space(d)
    attributes = _placement(d, len(space)) | {"storage_order": d.pick(0, 1)}
    return node("MaxPool", d.opset(), d.ties(d.n, 2, *space), outputs=2, **attributes)


@family()
def resizing(d):
    opset, mode = d.opset(), d.pick("nearest", "linear", "cubic")
    transformations = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    transformations += ["half_pixel_symmetric"] * (opset >= 19)
    if opset < 13 and mode == "nearest" and not d.is_for_reference:
        transformations.append("tf_half_pixel_for_nn")
    attributes = {"mode": mode, "coordinate_transformation_mode": d.pick(*transformations)}
    if mode == "nearest":
        attributes["nearest_mode"] = d.pick(None, "round_prefer_ceil", "floor", "ceil")
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": d.maybe(-0.5), "exclude_outside": d.pick(0, 1)}
    x, nothing = d.floats(d.n, 2, d.m, 8), fixed([], np.float32) if opset < 13 else None
    if d.pick(0, 1):
        scales = [1, 1, d.pick(0.5, 2, 4), d.pick(0.125, 0.5, 1, 2)]
        return node("Resize", opset, x, nothing, fixed(scales, np.float32), **attributes)
    # An oracle's rounded scale could put a nearest element on the other side of a tie.
    sizes = [d.pick(1, 2, 4, 16) if mode == "nearest" else d.number(1, 13) for _ in range(2)]
    if opset < 18:
        sizes = fixed([1, 2, *sizes])
        return node("Resize", opset, x[:1], nothing, nothing, sizes, **attributes)
    return node("Resize", opset, x, None, None, fixed(sizes), axes=[2, 3], **attributes)


@family("reference", is_general=False)
def resizing_with_options(d):
    attributes = {
        "mode": d.pick("linear", "cubic"),
        "antialias": d.pick(0, 1),
        "exclude_outside": d.pick(0, 1),
        "keep_aspect_ratio_policy": d.pick(None, "not_larger", "not_smaller"),
        "coordinate_transformation_mode": d.pick("half_pixel", "tf_crop_and_resize"),
    }
    roi = fixed([0.125, d.pick(0, -0.3), d.pick(0.75, 1.2), 0.875], np.float32)
    x, sizes = d.floats(d.n, d.m, 8), fixed(d.numbers(2, 2, 12))
    return node(
        "Resize", 19, x, roi, None, sizes, axes=[2, 1], extrapolation_value=5.0, **attributes
    )


@family()
def grid_sampling(d):
    opset, mode = d.opset(20 if d.is_for_reference else 16), d.pick("linear", "nearest", "cubic")
    space = [d.m, 4, 3][: 2 if opset < 20 or mode == "cubic" else d.pick(2, 3)]
    grid = d.floats(d.n, *[2, 3, 2][: len(space)], len(space), low=-2.5, high=2.5)
    # The reference moves a cubic's centre inside the border. ONNX Runtime and PyTorch do not.
    borders = [] if mode == "cubic" and d.is_for_reference else ["border"]
    attributes = {
        "mode": mode if opset >= 20 or mode == "nearest" else f"bi{mode}",
        "padding_mode": d.pick("zeros", "reflection", *borders),
        "align_corners": d.pick(0, 1),
    }
    return node("GridSample", opset, d.floats(d.n, 2, *space), grid, **attributes)


@family()
def affine_grid(d):
    space = d.numbers(d.pick(2, 3), 2, 4)
    theta, size = d.floats(2, len(space), len(space) + 1), fixed([2, 1, *space])
    return node("AffineGrid", 20, theta, size, align_corners=d.pick(0, 1))


@family()
def region_alignment(d):
    opset = d.opset(16) if d.is_for_reference else d.opset(11, 21)
    corners = np.sort(d.floats(d.m, 2, 2, low=-3, high=14), axis=1).reshape(-1, 4)
    attributes = {
        "mode": d.pick("avg", "max"),
        "output_height": d.number(1, 3),
        "output_width": d.number(1, 3),
        "sampling_ratio": d.pick(0, 2),
        "spatial_scale": d.pick(0.5, 1.0),
        "coordinate_transformation_mode": d.maybe("output_half_pixel") if opset >= 16 else None,
    }
    images = d.integers(d.m, low=0, high=d.n - 1)
    return node("RoiAlign", opset, d.floats(d.n, 2, d.m, 8), corners, images, **attributes)


@family(is_general=False)
def suppression(d):
    boxes, scores = d.floats(d.n, 3 * d.m, 4, low=1), d.floats(d.n, 2, 3 * d.m)
    limits = fixed([d.number(0, 9)]), *[fixed([d.pick(0.1, 0.5)], np.float32) for _ in range(2)]
    return node("NonMaxSuppression", 11, boxes, scores, *limits, center_point_box=d.pick(0, 1))


@family()
def normalisation(d):
    x, axis, epsilon = d.floats(d.n, 4, d.m, 3), d.axis(4), d.maybe(0.1)
    affine, channels = [d.floats(*x.shape[axis:]) for _ in range(2)], [d.floats(4), d.floats(4)]
    statistics = d.floats(4), d.floats(4, low=0.1)
    return d.pick(
        node("LayerNormalization", 17, x, *affine, axis=axis, epsilon=epsilon, outputs=3),
        node("RMSNormalization", 23, x, affine[0], axis=axis, epsilon=epsilon),
        node("BatchNormalization", d.opset(14), x, *channels, *statistics, epsilon=epsilon),
        node("BatchNormalization", 15, x, *channels, *statistics, training_mode=1, outputs=3),
        node("InstanceNormalization", d.opset(), x, *channels, epsilon=epsilon),
        node("GroupNormalization", 21, x, *channels, num_groups=d.pick(1, 2, 4)),
        node("LpNormalization", d.opset(), x, axis=axis or -4, p=d.pick(1, 2)),
        node("MeanVarianceNormalization", 13, x, axes=d.maybe([1, 2])),
        node("LRN", d.opset(), x, size=d.pick(3, 5), alpha=0.5, beta=d.maybe(0.5)),
        node(d.pick("GlobalAveragePool", "GlobalMaxPool"), d.opset(), x),
    )


@family()
def losses(d):
    space = d.pick((), (d.m,), (2, d.m))
    ignored = d.pick(None, 1, -1)
    labels = d.integers(d.n, *space, low=-1 if ignored == -1 else 0, high=3)
    labels.flat[0] = 0
    inputs = d.floats(d.n, 4, *space), labels, d.maybe(d.floats(4, low=0.1))
    operator = d.pick("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    reduction = d.pick(None, "none", "sum")
    return node(operator, d.opset(12), *inputs, ignore_index=ignored, reduction=reduction)


@family()
def attention(d):
    shared, past = d.pick(1, 2, 4), d.pick(0, d.m + 1)
    inputs = [d.floats(d.n, heads, d.m, 4) for heads in (4, shared, shared)]
    attributes = {"is_causal": d.pick(0, 1), "scale": d.maybe(0.3), "softcap": d.maybe(2.0)}
    if d.pick(0, 1):
        inputs = [x.reshape(d.n, d.m, -1) for x in inputs]
        attributes |= {"q_num_heads": 4, "kv_num_heads": shared}
    shape = (*d.pick((), (d.n, 1), (1, 4)), d.m, d.m + past)
    inputs.append(d.pick(None, d.floats(*shape), d.flags(*shape)))
    if not past:
        return node("Attention", d.opset(23), *inputs, **attributes)
    inputs += [d.floats(d.n, shared, past, 4) for _ in range(2)]
    mode = d.number(1, 3) if d.is_for_reference else None
    attributes |= {"qk_matmul_output_mode": mode, "outputs": 4 if mode else 3}
    return node("Attention", d.opset(23), *inputs, **attributes)


@family()
def rotation(d):
    turning, places = d.pick(4, 8), d.maybe(d.integers(d.n, d.m, low=0, high=19))
    tables = [d.floats(*((d.n, d.m) if places is None else (20,)), turning // 2) for _ in range(2)]
    x, heads = d.pick((d.floats(d.n, 2, d.m, 8), None), (d.floats(d.n, d.m, 16), 2))
    attributes = {"interleaved": d.pick(0, 1), "rotary_embedding_dim": turning % 8}
    return node("RotaryEmbedding", 23, x, *tables, places, num_heads=heads, **attributes)


@family("onnxruntime")
def recurrence(d):
    operator, gates, functions = d.pick(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction = d.pick("forward", "reverse", "bidirectional")
    count = 1 + (direction == "bidirectional")
    weights = [d.floats(count, gates * 3, width, low=-1, high=1) for width in (2, 3)]
    inputs = [d.floats(4, d.n, 2), *weights, d.maybe(d.floats(count, gates * 6))]
    inputs += [d.maybe(d.integers(d.n, low=1, high=4, dtype=np.int32))]
    inputs += [d.maybe(d.floats(count, d.n, 3))]
    names = [d.pick("Tanh", "Sigmoid", "Softsign") for _ in range(functions * count)]
    attributes = {"direction": direction, "activations": d.maybe(names), "clip": d.maybe(1.5)}
    if operator == "GRU":
        attributes["linear_before_reset"] = d.pick(0, 1)
    if operator == "LSTM":
        inputs += [d.maybe(d.floats(count, d.n, 3)), d.maybe(d.floats(count, 9))]
        attributes["input_forget"] = d.pick(0, 1)
    outputs = 3 if operator == "LSTM" else 2
    return node(operator, d.opset(), *inputs, hidden_size=3, outputs=outputs, **attributes)


@family()
def quantisation(d):
    opset = d.opset(19 if d.is_for_reference else 11)
    dtype = d.pick(np.int8, np.uint8, *[np.int16, np.uint16] * (opset >= 21))
    shape, attributes = d.pick(
        ((), {}),
        *[((7,), {"axis": d.pick(None, -2)})] * (opset >= 13),
        *[((d.n, 3, 2), {"axis": 1, "block_size": 3})] * (opset >= 21),
    )
    scale = d.floats(*shape, low=0.01, high=0.1)
    zero = d.pick(None, d.codes(dtype, *shape))
    if len(shape) < 2 and d.pick(0, 1):
        zero = fixed(np.full(shape, d.pick(0, 5, 128)).astype(dtype))
    if d.pick(0, 1):
        return node("QuantizeLinear", opset, d.floats(d.n, 7, 2), scale, zero, **attributes)
    codes = d.codes(dtype, d.n, 7, 2)
    if len(shape) < 2 and d.pick(0, 1):
        codes = fixed((np.arange(-21, 21).reshape(3, 7, 2) * 6).astype(dtype))
    return node("DequantizeLinear", opset, codes, scale, zero, **attributes)


@family()
def integer_products(d):
    # ONNX Runtime saturates pairs of products on some processors, unless both factors are uint8.
    dtype = d.pick(np.uint8, np.int8) if d.is_for_reference else np.uint8
    a, b = d.codes(np.uint8, d.n, d.m), d.codes(dtype, d.m, 4)
    x, weight = d.codes(np.uint8, d.n, 2, d.m, 4), d.codes(dtype, 4, 2, 2, 3)
    zeros, each = [d.codes(np.uint8), d.codes(dtype), d.codes(np.uint8)], d.codes(dtype, 4)
    if d.is_for_reference:
        # Its QLinearConv adds this before it rounds, so an odd one would turn the ties.
        zeros[2] &= 254
    scales = [fixed(2.0**-power, np.float32) for power in (6, 7, 4)]
    placement = {"pads": d.numbers(4, 0, 1), "strides": d.numbers(2, 1, 2)}

    def interleaved(left, right):
        return left, scales[0], zeros[0], right, scales[1], zeros[1], scales[2], zeros[2]

    bias = d.maybe(d.integers(4, low=-999, high=999, dtype=np.int32))
    return d.pick(
        node("MatMulInteger", 11, a, b, zeros[0], d.pick(zeros[1], each)),
        node("ConvInteger", 11, x, weight, *zeros[:2], **placement),
        node("QLinearMatMul", d.opset(), *interleaved(a, b)),
        node("QLinearConv", 11, *interleaved(x, weight), bias, **placement),
        node("DynamicQuantizeLinear", 11, d.floats(d.n, d.m, low=d.pick(-3, 1)), outputs=3),
    )
