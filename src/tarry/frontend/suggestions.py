"""Advice for a name or a keyword that Tarry does not have, PyTorch's and NumPy's above all."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tarry.core.errors import AttributeLookupError, KeywordError

_RENAMED = {
    "absolute": "abs",
    "amax": "max",
    "amin": "min",
    "arccos": "acos",
    "arccosh": "acosh",
    "arcsin": "asin",
    "arcsinh": "asinh",
    "arctan": "atan",
    "arctan2": "atan2",
    "arctanh": "atanh",
    "array": "asarray",
    "as_tensor": "asarray",
    "bitwise_not": "bitwise_invert",
    "bmm": "matmul",
    "bool_": "bool",
    "broadcast_tensors": "broadcast_arrays",
    "cat": "concat",
    "clamp": "clip",
    "concatenate": "concat",
    "conjugate": "conj",
    "conv1d": "conv",
    "conv2d": "conv",
    "conv3d": "conv",
    "cumprod": "cumulative_prod",
    "cumsum": "cumulative_sum",
    "div": "divide",
    "eq": "equal",
    "from_numpy": "from_dlpack",
    "ge": "greater_equal",
    "gt": "greater",
    "index_select": "take",
    "invert": "bitwise_invert",
    "jit": "compile",
    "le": "less_equal",
    "left_shift": "bitwise_left_shift",
    "lt": "less",
    "manual_seed": "random.seed",
    "mm": "matmul",
    "mod": "remainder",
    "movedim": "moveaxis",
    "mul": "multiply",
    "ndarray": "Tensor",
    "ne": "not_equal",
    "neg": "negative",
    "norm": "linalg.vector_norm",
    "outer": "linalg.outer",
    "power": "pow",
    "rand": "random.uniform",
    "randint": "random.integers",
    "randn": "random.normal",
    "randperm": "random.permutation",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
    "sub": "subtract",
    "tensor": "asarray",
    "true_divide": "divide",
    "unbind": "unstack",
    "unique": "unique_values",
}
_DTYPES = {"double": "float64", "float": "float32", "half": "float16", "int": "int32"}
_DTYPES |= {"long": "int64", "bfloat16": "bfloat16", "bool": "bool"}
_SWAP = "use ty.permute_dims(x, axes), ty.moveaxis(x, source, destination) or x.mT"
_STRIDES = "ask x.is_contiguous(order) or ty.shares_memory(a, b)"
_ADVICE = {
    "backward": "use ty.grad(fn), which returns the gradients",
    "chunk": "use ty.split(x, sections), whose sections must be equal",
    "clone": "use x.copy()",
    "cpu": 'use x.to_device("cpu")',
    "cuda": 'use x.to_device("cuda")',
    "detach": "use ty.stop_gradient(x)",
    "dim": "use x.ndim",
    "dot": "use x @ y or ty.vecdot(x, y)",
    "expand": "use ty.broadcast_to(x, shape), in which a size cannot be -1",
    "expand_as": "use ty.broadcast_to(x, other.shape)",
    "flat": "use x.reshape(-1)",
    "fill": "write x[...] = value",
    "fill_": "write x[...] = value",
    "copy_": "write x[...] = other",
    "zero_": "write x[...] = 0",
    "gather": "use ty.take_along_axis(x, indices, axis=...)",
    "isclose": "use ty.allclose, or write abs(a - b) <= atol + rtol * abs(b)",
    "masked_select": "write x[mask]",
    "names": "use x.axis_names",
    "narrow": "use a slice, as in x[:, start : start + length]",
    "numel": "use x.size, which is not a method",
    "permute": "use ty.permute_dims(x, axes) or x.transpose(axes), with the axes in a tuple",
    "ravel": "use x.reshape(-1), which is a view where it can be, or x.flatten(), a copy",
    "resize": "use ty.interpolate(x, size) for images, or ty.reshape and ty.tile as NumPy does",
    "repeat_interleave": "use ty.repeat(x, repeats, axis=...)",
    "stride": _STRIDES,
    "strides": _STRIDES,
    "swapaxes": _SWAP,
    "swapdims": _SWAP,
    "t": "use x.T",
    "to": "use x.astype(dtype) or x.to_device(device)",
    "type": "use x.dtype or x.astype(dtype)",
    "type_as": "use x.astype(other.dtype)",
    "unfold": "use ty.sliding_window_view(x, size, axis), and slice that for a step",
    "unsqueeze": "use ty.expand_dims(x, axis=...), or index with None",
    "view": "use x.reshape(shape), which copies where no view exists unless given copy=False",
    "view_as": "use x.reshape(other.shape)",
}
# Methods of PyTorch's that mean something else than our function of the same name.
_FALSE_FRIENDS = {
    "repeat": "use ty.tile(x, counts) for PyTorch's meaning, or ty.repeat(x, ...) for NumPy's",
    "split": "use ty.split(x, ...), which takes a number of sections or cut points, not sizes",
    "sort": "use ty.sort(x), which returns a sorted copy, and ty.argsort(x) for the indices",
}
_KEYWORDS = {
    "axis": ("dim", "dims", "axes", "dimension"),
    "axes": ("dim", "dims", "axis"),
    "axis1": ("dim1",),
    "axis2": ("dim2",),
    "axis_names": ("names",),
    "correction": ("ddof", "unbiased"),
    "k": ("diagonal",),
    "keepdims": ("keepdim",),
    "shape": ("size", "newshape"),
    "shift": ("shifts",),
}


def our_name(name: str) -> str:
    """What Tarry calls a function of NumPy's or PyTorch's."""
    return _RENAMED.get(name, name)


def _nearest(name: str, known: Iterable[str], prefix: str) -> str | None:
    import difflib  # Deferred: only a mistake needs it.

    public = [each for each in known if not each.startswith("_")]
    close = difflib.get_close_matches(name, public, n=1, cutoff=0.75)
    return f"did you mean {prefix}{close[0]}?" if close else None


def _missing(owner: str, name: str, advice: str | None) -> AttributeError:
    message = f"{owner} has no attribute {name!r}"
    return AttributeLookupError(f"{message}: {advice}" if advice else message)


def missing_function(name: str, public: Collection[str]) -> AttributeError:
    """The error for `ty.name`."""
    if name.startswith("_"):
        return AttributeError(f"module 'tarry' has no attribute {name!r}")
    ours = _RENAMED.get(name) or _DTYPES.get(name)
    advice = f"use ty.{ours}" if ours else _ADVICE.get(name) or _nearest(name, public, "ty.")
    return _missing("module 'tarry'", name, advice)


def missing_method(
    name: str, methods: Collection[str], functions: Collection[str]
) -> AttributeError:
    """The error for `x.name`."""
    if name.startswith("_"):
        return AttributeError(f"'Tensor' object has no attribute {name!r}")
    advice = _FALSE_FRIENDS.get(name) or _ADVICE.get(name)
    ours = our_name(name.removesuffix("_"))
    if name in _DTYPES:
        advice = f"use x.astype(ty.{_DTYPES[name]})"
    elif advice is None and ours in functions:
        advice = f"use ty.{ours}(x, ...)"
        if name.endswith("_"):
            advice = f"write x[...] = ty.{ours}(x, ...)"
    return _missing("a Tensor", name, advice or _nearest(name, methods, "x."))


def wrong_keyword(function: str, keywords: Sequence[str], given: Iterable[str]) -> KeywordError:
    """The error for the first of the `given` keywords that a function does not take."""
    unknown = next(keyword for keyword in given if keyword not in keywords)
    ours = next((each for each in keywords if unknown in _KEYWORDS.get(each, ())), None)
    if ours:
        advice = f"write {ours}="
    else:
        advice = f"its keywords are {', '.join(keywords)}" if keywords else "it takes no keywords"
    if "correction" in keywords:
        advice += ". It divides by n; for PyTorch's n - 1, pass correction=1"
    elif function in ("max", "min") and unknown in ("dim", "keepdim"):
        advice += f". It gives only the values; for the indices too, use ty.{function}_with_index"
    return KeywordError(f"{function} has no parameter {unknown}=: {advice}")


def too_many_arguments(
    function: str, positional: Sequence[str], keywords: Sequence[str]
) -> KeywordError:
    """The error for a call that gives more by position than a function takes."""
    message = f"{function} takes only {', '.join(positional)} by position"
    if function == "round":
        return KeywordError(f"{message}: for some decimals, write ty.round(x * 100) / 100")
    advice = f": name the rest, as {', '.join(f'{each}=' for each in keywords)}" if keywords else ""
    return KeywordError(message + advice)


def missing_arguments(function: str, missing: Sequence[str]) -> KeywordError:
    """The error for a call that gives fewer arguments than a function needs."""
    message = f"{function} is missing {' and '.join(missing)}"
    if function == "where" and len(missing) == 2:
        message += ": for the indices at which a mask is true, use ty.nonzero(mask)"
    return KeywordError(message)
