"""A stand-in for cuBLASLt, written from its headers, which refuses whatever they leave in doubt.

It shares no constant with the code under test.
"""

import ctypes
import itertools
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided

from tarry.backends.cuda.cublaslt import SIGNATURES

NOT_INITIALIZED, INVALID_VALUE, NOT_SUPPORTED = 1, 7, 15
SINGLE, DOUBLE, HALF, BRAIN = 0, 1, 2, 14
DTYPES = {SINGLE: np.float32, DOUBLE: np.float64, HALF: np.float16, BRAIN: ml_dtypes.bfloat16}
TF32 = 77
# The compute type, the scale type, the factors' type and the result's type.
SUPPORTED = {
    (68, SINGLE, SINGLE, SINGLE),
    (TF32, SINGLE, SINGLE, SINGLE),
    (70, DOUBLE, DOUBLE, DOUBLE),
    *((68, SINGLE, half, result) for half in (HALF, BRAIN) for result in (half, SINGLE)),
}
ATTRIBUTES = {
    "MatmulDesc": {3: ("transa", ctypes.c_int32), 4: ("transb", ctypes.c_int32)},
    "MatrixLayout": {5: ("batch", ctypes.c_int32), 6: ("stride", ctypes.c_int64)},
    "MatmulPreference": {
        1: ("workspace", ctypes.c_uint64),
        3: ("schemes", ctypes.c_uint32),
        **{5 + k: (name, ctypes.c_uint32) for k, name in enumerate("abcd")},
    },
}
IN_PLACE, IN_OUTPUT_TYPE = 1, 4


class RefusalError(Exception):
    """A status other than success, and the reason for it."""


def require(condition, reason, status=INVALID_VALUE):
    if not condition:
        raise RefusalError(status, reason)


class StandIn:
    """Takes the place of the loaded library.

    `memory(address, nbytes)` is the emulator's memory there, and raises if there is none.
    `enqueue(stream, work)` runs `work` in the stream's order.
    """

    def __init__(self, memory, enqueue=lambda stream, work: work()):
        self.memory, self.enqueue = memory, enqueue
        self.objects, self.serials = {}, itertools.count(1)
        self.algorithms, self.products, self.refusals = [], [], []
        handlers = {
            "Create": lambda made: self.make(made, "handle"),
            "MatmulDescCreate": self.make_operation,
            "MatrixLayoutCreate": self.make_layout,
            "MatmulPreferenceCreate": self.make_preference,
            "MatmulAlgoGetHeuristic": self.choose,
            "Matmul": self.multiply,
        }
        for kind in ATTRIBUTES:
            handlers[f"{kind}SetAttribute"] = lambda *given, kind=kind: self.set(kind, *given)
            handlers[f"{kind}Destroy"] = lambda number, kind=kind: self.destroy(kind, number)
        for name, handler in handlers.items():
            setattr(self, f"cublasLt{name}", self.exported(f"cublasLt{name}", handler))

    def exported(self, name, handler):
        """Arguments pass through real C types, so that whatever would be cut short there is."""
        failures = []

        def guarded(*arguments):
            try:
                handler(*arguments)
            except RefusalError as refusal:
                status, reason = refusal.args
                self.refusals.append(reason)
                return status
            except BaseException as failure:
                failures.append(failure)
            return 0

        function = ctypes.CFUNCTYPE(ctypes.c_int, *SIGNATURES[name])(guarded)

        def call(*arguments):
            status = function(*arguments)
            if failures:
                raise failures.pop()
            return status

        return call

    def make(self, made, kind, **fields):
        made[0] = number = next(self.serials)
        self.objects[number] = SimpleNamespace(kind=kind, **fields)

    def find(self, kind, number):
        found = self.objects.get(number)
        status = NOT_INITIALIZED if kind == "handle" else INVALID_VALUE
        require(found is not None and found.kind == kind, f"not a live {kind}", status)
        return found

    def destroy(self, kind, number):
        self.find(kind, number)
        del self.objects[number]

    def make_operation(self, made, compute, scale):
        self.make(made, "MatmulDesc", compute=compute, scale=scale, transa=0, transb=0)

    def make_layout(self, made, type, rows, columns, leading):
        shape = {"rows": rows, "columns": columns, "leading": leading}
        self.make(made, "MatrixLayout", type=type, batch=1, stride=0, **shape)

    def make_preference(self, made):
        self.make(made, "MatmulPreference", workspace=0, schemes=7, **dict.fromkeys("abcd", 256))

    def set(self, kind, number, attribute, address, size):
        require(attribute in ATTRIBUTES[kind], f"attribute {attribute} of {kind}")
        name, value = ATTRIBUTES[kind][attribute]
        require(size == ctypes.sizeof(value), f"the size of {name}")
        setattr(self.find(kind, number), name, value.from_address(address).value)

    def problem(self, handle, operation, layouts):
        self.find("handle", handle)
        operation = self.find("MatmulDesc", operation)
        a, b, c, d = layouts = [self.find("MatrixLayout", each) for each in layouts]
        types = (operation.compute, operation.scale, a.type, d.type)
        is_supported = types in SUPPORTED and a.type == b.type and c.type == d.type
        require(is_supported, f"the types {types}", NOT_SUPPORTED)
        for each in layouts:
            require(0 < each.rows <= each.leading < 1 << 31, "rows or the leading dimension")
            require(0 < each.columns < 1 << 31, "columns")
            require(each.batch == d.batch > 0 and each.stride >= 0, "batches that differ")
        require(d.batch < 1 << 16, "a batch beyond a grid's depth", NOT_SUPPORTED)
        require({operation.transa, operation.transb} <= {0, 1}, "an operation")
        m, k = (a.columns, a.rows) if operation.transa else (a.rows, a.columns)
        depth, n = (b.columns, b.rows) if operation.transb else (b.rows, b.columns)
        require(k == depth and (m, n) == (c.rows, c.columns) == (d.rows, d.columns), "shapes")
        return [SimpleNamespace(**vars(each)) for each in (operation, *layouts)]

    def choose(self, handle, operation, a, b, c, d, preference, wanted, results, count):
        """The most demanding algorithm that the preferences allow."""
        problem = self.problem(handle, operation, (a, b, c, d))
        require(wanted > 0, "no algorithm was asked for")
        preference = SimpleNamespace(**vars(self.find("MatmulPreference", preference)))
        self.algorithms.append((problem, preference))
        ctypes.memset(results, 0, 96)
        ctypes.c_uint64.from_address(results).value = len(self.algorithms)
        ctypes.c_size_t.from_address(results + 64).value = preference.workspace
        ctypes.c_int.from_address(count).value = 1

    def multiply(self, handle, operation, alpha, a, a_form, b, b_form, beta, *rest):
        c, c_form, d, d_form, algorithm, workspace, workspace_bytes, stream = rest
        problem = self.problem(handle, operation, (a_form, b_form, c_form, d_form))
        operation, *layouts = problem
        chosen_for, preference = self.algorithms[ctypes.c_uint64.from_address(algorithm).value - 1]
        require(chosen_for == problem, "the algorithm of another problem", NOT_SUPPORTED)
        require(workspace_bytes >= preference.workspace, "too little workspace")
        require(workspace % 256 == 0, "a workspace that is not aligned to 256 bytes")
        for name, pointer in zip("abcd", (a, b, c, d)):
            require(pointer % getattr(preference, name) == 0, f"{name} is not aligned as promised")
        scalar = ctypes.c_double if operation.scale == DOUBLE else ctypes.c_float
        scales = [scalar.from_address(each).value for each in (alpha, beta)]
        self.products.append(problem)

        def work():
            views, histories = zip(*map(self.view, (a, b, c, d), layouts))
            scratch = self.memory(workspace, workspace_bytes)
            for written in (views[3], scratch.data):
                others = [each for each in (*views[:2], views[3]) if each is not written]
                assert not any(np.shares_memory(written, each) for each in others), "an overlap"
            for history in histories[: 3 if scales[1] else 2]:
                assert history.all(), "cuBLASLt read what was never written"
            scratch.forget()
            _compute(operation, preference, views, scales)
            histories[3][...] = 1

        self.enqueue(stream, work)

    def view(self, pointer, layout):
        """The elements, and the histories of their bytes. A column's elements are neighbours."""
        dtype = np.dtype(DTYPES[layout.type])
        shape = (layout.batch, layout.rows, layout.columns, dtype.itemsize)
        steps = np.array([layout.stride, 1, layout.leading, 0]) * dtype.itemsize + [0, 0, 0, 1]
        assert pointer % dtype.itemsize == 0, "a pointer inside an element"
        data, history, _ = self.memory(pointer, 1 + int((np.array(shape) - 1) @ steps))
        bits = as_strided(data.view(f"u{dtype.itemsize}"), shape[:3], steps[:3])
        return bits.view(dtype), as_strided(history, shape, steps * history.itemsize)


def _compute(operation, preference, views, scales):
    (a, b, c, d), (alpha, beta) = views, scales
    wide = DTYPES[operation.scale]
    a, b = a.astype(wide), b.astype(wide)
    if operation.compute == TF32:
        a, b = ((each.view(np.uint32) & 0xFFFFE000).view(np.float32) for each in (a, b))
    a, b = a.mT if operation.transa else a, b.mT if operation.transb else b
    with np.errstate(all="ignore"):
        total = a @ b
        if preference.schemes & (IN_PLACE | IN_OUTPUT_TYPE):
            half = a.shape[-1] // 2
            first = (a[..., :half] @ b[:, :half]).astype(d.dtype).astype(wide)
            total = first + a[..., half:] @ b[:, half:]
        d[...] = alpha * total + (beta * c.astype(wide) if beta else 0)
