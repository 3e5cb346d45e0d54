import subprocess
import sys

import pytest

SCATTERED = """
import ctypes, mmap
from tarry.backends.cpu import jit
from tarry.backends.cpu.llvm import Module
from tarry.backends.cpu.target import host_target
from tarry.core.dtypes import int64

module = Module(host_target())
code = module.function("square", [int64])
code.finish(code.look_up([k * k for k in range(9)], int64, code.parameters[0]))
object_code = jit.object_code(str(module), host_target())
libraries, held = [jit.Library(object_code, "square")], []

def reserve(size):
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=0)

for _ in range(4):
    # Fill every gap, then leave one free page more than 2 GB from any other.
    for size in (1 << 24, 1 << 20, 1 << 16, mmap.PAGESIZE):
        held += [reserve(size) for _ in range(4000)]
    page = held.pop()
    held.append(reserve(3 << 30))
    held += [reserve(mmap.PAGESIZE) for _ in range(1000)]
    page.close()
    libraries.append(jit.Library(object_code, "square"))
    square = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(libraries[-1].addresses["square"])
    assert square(7) == 49
"""


@pytest.mark.skipif(sys.platform != "linux", reason="arranges Linux's address space")
def test_code_reaches_its_constants_in_a_fragmented_address_space():
    subprocess.run([sys.executable, "-c", SCATTERED], check=True, timeout=120)
