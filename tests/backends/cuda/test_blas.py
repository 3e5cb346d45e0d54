"""What Tarry believes of cuBLASLt is what its headers say, and every status is heeded."""

import ctypes
import gc
import re
from functools import cache
from importlib.metadata import files

import pytest

import tarry as ty
from tarry.backends.cuda import blas, cublaslt
from tarry.backends.cuda.blas import Layout, Problem
from tests.support.gpu import blas as stand_in
from tests.support.gpu.blas import StandIn
from tests.support.gpu.emulator import Memory

C_TYPES = {
    "int": ctypes.c_int,
    "float": ctypes.c_float,
    "size_t": ctypes.c_size_t,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "uint32_t": ctypes.c_uint32,
    "uint64_t": ctypes.c_uint64,
}
PROBLEM = Problem(
    Layout(ty.float32, 3, 5, 4, 0),
    Layout(ty.float32, 2, 5, 2, 10),
    Layout(ty.float32, 3, 2, 4, 8),
    transposes=(False, True),
    batch=2,
    tf32=False,
    workspace=1024,
    alignments=(16, 16, 4),
)


@cache
def headers():
    wanted = {"cublasLt.h", "cublas_api.h", "library_types.h", "driver_types.h"}
    found = (each for name in ("nvidia-cublas", "nvidia-cuda-runtime") for each in files(name))
    return "\n".join(each.read_text() for each in found if each.name in wanted)


@cache
def declarations():
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", headers(), flags=re.DOTALL)


def value_of(name):
    return int(re.search(rf"\b{name}\s*=\s*(\w+)", declarations())[1], 0)


def type_of(declared):
    """The ctypes type that passes a parameter or holds a field like the declared one."""
    kind = declared.removeprefix("const ").split()[0]
    if "*" in declared or "[]" in declared or re.search(rf"\*\s*{kind};", declarations()):
        return ctypes.c_void_p
    if kind in C_TYPES:
        return C_TYPES[kind]
    is_enumeration = rf"typedef enum[^{{;]*{{[^}}]*}}\s*{kind};|typedef enum {kind}\s*{{"
    assert re.search(is_enumeration, declarations()), kind
    return ctypes.c_int


def test_constants_have_the_values_in_the_headers():
    constants = {
        name: x for name, x in vars(cublaslt).items() if name.startswith(("CUDA_", "CUBLAS"))
    }
    constants |= {f"CUBLAS_STATUS_{each.name}": each.value for each in cublaslt.Status}
    assert len(constants) == 30
    for name, constant in constants.items():
        if isinstance(constant, cublaslt.Attribute):
            comment = headers()[: headers().index(f"{name} = ")].rpartition("/**")[2]
            assert constant.kind is C_TYPES[re.search(r"\* (u?int\d+_t)", comment)[1]], name
            constant = constant.number
        assert constant == value_of(name), name


def test_the_stand_in_has_them_too():
    named = {
        "CUDA_R_32F": stand_in.SINGLE,
        "CUDA_R_64F": stand_in.DOUBLE,
        "CUDA_R_16F": stand_in.HALF,
        "CUDA_R_16BF": stand_in.BRAIN,
        "CUBLAS_COMPUTE_32F_FAST_TF32": stand_in.TF32,
        "CUBLASLT_REDUCTION_SCHEME_INPLACE": stand_in.IN_PLACE,
        "CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE": stand_in.IN_OUTPUT_TYPE,
    }
    assert named == {name: value_of(name) for name in named}


@pytest.mark.parametrize("name", cublaslt.SIGNATURES)
def test_functions_take_what_they_are_declared_to(name):
    listed = re.search(rf"cublasStatus_t CUBLASWINAPI {name}\(([^)]*)\);", declarations())[1]
    ours = [
        ctypes.c_void_p if each is ctypes.POINTER(ctypes.c_void_p) else each
        for each in cublaslt.SIGNATURES[name]
    ]
    assert ours == [type_of(each.strip()) for each in listed.split(",")]


def fields_of(name):
    body = re.search(rf"typedef struct {{([^}}]*)}} {name};", declarations())[1]
    fields = []
    for kind, field, count in re.findall(r"(\w+) (\w+)(?:\[(\d+)\])?;", body):
        element = fields_of(kind)[0][1] if kind == "cublasLtMatmulAlgo_t" else type_of(kind)
        fields.append((field, element * int(count) if count else element))
    return fields


def test_the_result_of_a_heuristic_is_laid_out_as_declared():
    assert len(fields_of("cublasLtMatmulAlgo_t")) == 1
    assert list(cublaslt.HeuristicResult._fields_) == fields_of("cublasLtMatmulHeuristicResult_t")


class WithRealDescriptors:
    """The library itself, but for the calls that need a GPU."""

    def __getattr__(self, name):
        return getattr(cublaslt.load(), name)

    def cublasLtCreate(self, made):
        return 0

    def cublasLtMatmulAlgoGetHeuristic(self, *arguments):
        arguments[-1]._obj.value = 1
        return 0


@pytest.mark.parametrize("dtype", blas.DATA_TYPES, ids=str)
def test_the_library_itself_accepts_the_descriptors(dtype):
    layouts = [each._replace(dtype=dtype) for each in PROBLEM[:3]]
    prepared = blas._Prepared(WithRealDescriptors(), 0, Problem(*layouts, *PROBLEM[3:]))
    stride, size = ctypes.c_int64(), ctypes.c_size_t
    attribute = value_of("CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET")
    asked = prepared.layouts[1], attribute, ctypes.byref(stride), size(8), ctypes.byref(size())
    assert cublaslt.load().cublasLtMatrixLayoutGetAttribute(*asked) == 0
    assert stride.value == 10


@pytest.fixture
def library(monkeypatch):
    memory = Memory.allocate(4096)
    memory.count_as_written()
    made = StandIn(lambda address, nbytes: memory.part(address - memory.address, nbytes))
    made.addresses = [memory.address + offset for offset in (0, 256, 516, 1024)]
    monkeypatch.setattr(cublaslt, "load", lambda: made)
    return made


@pytest.mark.parametrize("name", [name for name in cublaslt.SIGNATURES if "Destroy" not in name])
def test_each_failure_is_reported_and_leaks_nothing(library, name):
    setattr(library, name, lambda *_: cublaslt.Status.INTERNAL_ERROR)
    with pytest.raises(ty.TarryError, match=f"{name} failed with CUBLAS_STATUS_INTERNAL_ERROR"):
        PROBLEM.prepare(0)(0, library.addresses)
    gc.collect(1)
    assert {each.kind for each in library.objects.values()} <= {"handle"}


def test_no_memory_and_no_algorithm(library):
    library.cublasLtMatmulAlgoGetHeuristic = lambda *_: 0
    with pytest.raises(ty.TarryError, match="no algorithm for a float32 product"):
        PROBLEM.prepare(0)
    library.cublasLtMatmulDescCreate = lambda *_: cublaslt.Status.ALLOC_FAILED
    with pytest.raises(MemoryError, match="the GPU is out of memory"):
        PROBLEM.prepare(0)


def test_no_more_alignment_is_promised_than_every_column_has(library):
    PROBLEM.prepare(0)(0, library.addresses)
    ((_, preference),) = library.algorithms
    assert (preference.a, preference.b, preference.c, preference.d) == (16, 8, 4, 4)
    assert preference.schemes == value_of("CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"left": PROBLEM.left._replace(leading=2)}, "leading dimension"),
        ({"left": PROBLEM.left._replace(dtype=ty.float16)}, "the types"),
        ({"right": PROBLEM.right._replace(batch_stride=-10)}, "batches"),
        ({"transposes": (False, False)}, "shapes"),
        ({"batch": 1 << 16}, "a batch beyond"),
        ({"alignments": (16, 16, 16)}, "not aligned as promised"),
    ],
)
def test_the_stand_in_refuses_what_the_library_would(library, changes, reason):
    with pytest.raises(ty.TarryError, match="CUBLAS_STATUS_"):
        PROBLEM._replace(**changes).prepare(0)(0, library.addresses)
    assert reason in library.refusals[0]
