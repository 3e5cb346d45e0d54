"""What to write in the place of PyTorch's names that `tarry.nn` does without."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NoReturn

LAYERS = {
    "CrossEntropyLoss": "call nn.cross_entropy",
    "LogSoftmax": "call ty.log_softmax, which Sequential takes as it is",
    "MSELoss": "write ty.mean((x - target) ** 2)",
    "ModuleDict": "a plain dict of modules in an attribute does as well",
    "MultiheadAttention": "build it from nn.Linear and nn.scaled_dot_product_attention",
    "Parameter": "every tensor in a module's attribute is a parameter",
    "ParameterDict": "a plain dict of tensors in an attribute does as well",
    "ParameterList": "a plain list of tensors in an attribute does as well",
    "Softmax": "call ty.softmax, which Sequential takes as it is",
    "functional": "the functions are in tarry itself, such as ty.relu, ty.conv and ty.max_pool",
}
INITIALISERS = {
    "constant_": "write x[...] = value",
    "ones_": "write x[...] = 1",
    "zeros_": "write x[...] = 0",
}


def for_missing_names(module: str, advice: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A `__getattr__` for `module`."""

    def refuse(name: str) -> NoReturn:
        instead = f": {advice[name]}" if name in advice else ""
        raise AttributeError(f"module {module!r} has no attribute {name!r}{instead}")

    return refuse
