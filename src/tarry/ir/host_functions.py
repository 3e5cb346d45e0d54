"""The NumPy functions that a graph may call. A graph from a file can name no others."""

from typing import NamedTuple


class HostFunction(NamedTuple):
    module: str
    """The submodule of NumPy that has it."""
    arity: int
    keywords: tuple[str, ...] = ()


_ONE_AXIS = HostFunction("fft", 1, ("n", "axis", "norm"))
_MANY_AXES = HostFunction("fft", 1, ("s", "axes", "norm"))

HOST_FUNCTIONS = {
    "cholesky": HostFunction("linalg", 1, ("upper",)),
    "det": HostFunction("linalg", 1),
    "eig": HostFunction("linalg", 1),
    "eigh": HostFunction("linalg", 1, ("UPLO",)),
    "eigvals": HostFunction("linalg", 1),
    "eigvalsh": HostFunction("linalg", 1, ("UPLO",)),
    "inv": HostFunction("linalg", 1),
    "qr": HostFunction("linalg", 1, ("mode",)),
    "slogdet": HostFunction("linalg", 1),
    "solve": HostFunction("linalg", 2),
    "svd": HostFunction("linalg", 1, ("full_matrices", "compute_uv", "hermitian")),
    "svdvals": HostFunction("linalg", 1),
    **dict.fromkeys(("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"), _ONE_AXIS),
    **dict.fromkeys(("fftn", "ifftn", "rfftn", "irfftn"), _MANY_AXES),
}
