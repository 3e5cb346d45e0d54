"""Compiles CUDA C++ for the emulator with g++, many sources at a time, and keeps the results."""

import ctypes
import fcntl
import hashlib
import os
import re
import shutil
import struct
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

NATIVE = Path(__file__).with_name("native")
CACHE = Path(os.environ.get("TARRY_EMULATOR_CACHE") or NATIVE.parents[3] / "build" / "emulator")

_COMMON = "-std=c++17 -shared -fPIC -pipe -ffp-contract=off -fno-exceptions -fcf-protection=none"
# The optimiser would take longer than the kernels do.
_FOR_KERNELS = f"""{_COMMON} -O0 -w -nostdlib -nostdinc -fno-rtti -fno-asynchronous-unwind-tables
    -fsigned-char -fno-gnu-unique -fno-threadsafe-statics -fno-stack-protector
    -fsanitize=thread,signed-integer-overflow,integer-divide-by-zero,bounds,alignment
    -fsanitize=shift,float-cast-overflow
    -fno-sanitize-recover --param=tsan-instrument-func-entry-exit=0
    -ftrivial-auto-var-init=pattern"""

_SIGNATURE = re.compile(r"\bkernel\s*\(([^)]*)\)")
_DYNAMIC_SHARED = re.compile(r'\bextern\s+([^;"]*?)__shared__([^;]*);')
_STRINGS = r'(?:\s*"[^"]*")+'
_ASSEMBLY = re.compile(rf"\basm\s*(?:volatile\s*)?\(({_STRINGS})([^;]*)\)\s*;")
_OPERAND = re.compile(r'"([=+]?)\w"\s*(\([^"]*\))')


class Compiled(NamedTuple):
    entry: int
    base: int
    """The address at which its library is loaded."""
    shared: list[tuple[int, int]]
    """The address and the bytes of each static array in shared memory."""
    constants: list[tuple[int, int]]
    batch: Path


_loaded: dict[str, Compiled] = {}


@cache
def pointers_among_parameters(source):
    return tuple("*" in each for each in _SIGNATURE.search(source)[1].split(",") if each.strip())


def parameter_count(source):
    return len(pointers_among_parameters(source))


def built(name, *arguments):
    """The library that g++ makes of `arguments`, which may depend on any file in `NATIVE`."""
    path = CACHE / _digest(_version(), *map(str, arguments)) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(*_COMMON.split(), *arguments, "-o", draft := path.with_suffix(".draft"))
            draft.rename(path)
    return path


@cache
def emulator():
    flags = ["-O2", "-fwrapv", "-fno-semantic-interposition", "-fno-strict-aliasing"]
    path = built("emulator.so", *flags, NATIVE / "emulator.cpp")
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def load(sources):
    """A compiled kernel for each source. Those that are new share one run of g++."""
    sources = list(sources)
    names = {_name(each): each for each in sources if each not in _loaded}
    if new := {name: each for name, each in names.items() if not _library(name).exists()}:
        _compile_together(new)
    for name, source in names.items():
        _loaded[source] = _open(name)
    return [_loaded[each] for each in sources]


def line_of(compiled, address):
    """The line of the source that the call which returns to `address` is on."""
    with tempfile.TemporaryDirectory() as folder:
        # Debugging information changes no instruction, so only a fault need pay for it.
        _link(compiled.batch, library := Path(folder, "kernels.so"), "-g1")
        command = ["addr2line", "--exe", library, hex(address - 1 - compiled.base)]
        found = re.search(r":(\d+)", subprocess.check_output(command, text=True))
    return int(found[1]) if found else 0


def _digest(*texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:24]


@cache
def _version():
    return _digest(*(each.read_text() for each in sorted(NATIVE.iterdir())))


@cache
def _kernel_version():
    return _digest((NATIVE / "cuda.h").read_text(), Path(__file__).read_text())


def _name(source):
    return "k" + _digest(_kernel_version(), source)


def _library(name):
    return CACHE / "kernels" / f"{name}.so"


def _compile(*arguments):
    assert shutil.which("g++"), "the emulated GPU needs g++, version 12 or later"
    done = subprocess.run(["g++", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, f"g++ failed:\n{done.stderr[:4000]}"


def _link(source, library, *flags):
    _compile(*_FOR_KERNELS.split(), *flags, "-include", NATIVE / "cuda.h", source, "-o", library)


def _compile_together(sources):
    (folder := CACHE / "kernels").mkdir(parents=True, exist_ok=True)
    descriptor, path = tempfile.mkstemp(".cpp", "batch-", folder)
    with open(descriptor, "w") as file:
        file.writelines(_unit(name, source) for name, source in sources.items())
    _link(path, library := Path(path).with_suffix(".so"))
    for name in sources:
        # Another process may have been quicker, and its library is as good.
        with suppress(FileExistsError):
            _library(name).symlink_to(library.name)


def _unit(name, source):
    """The source in a namespace of its own. Only what C++ has no syntax for is rewritten."""
    text = _DYNAMIC_SHARED.sub(r'extern \1\2 __asm__("dynamic_shared");', source)
    text = _ASSEMBLY.sub(_call_of_instruction, text)
    positions = ", ".join(map(str, range(parameter_count(source))))
    macros = ["kernel", *re.findall(r"#\s*define\s+(\w+)", source)]
    return "\n".join(
        [
            f"#define kernel kernel_{name}",
            f"namespace {name} {{",
            f'#line 1 "{name}.cu"',
            text,
            f'extern "C" void {name}(long long* w) {{ Positions<{positions}>::call(kernel, w); }}',
            "}",
            *(f"#undef {macro}" for macro in macros),
            "",
        ]
    )


def _call_of_instruction(match):
    # Operands pass through variables, so that one in memory is checked like any other access.
    before = after = ""
    for number, (mode, operand) in enumerate(_OPERAND.findall(match[2])):
        before += f"auto ptx{number} = {f'(__typeof__{operand})0' if mode == '=' else operand}; "
        after += f"{operand} = ptx{number}; " if mode else ""
    instruction, *listed = re.sub(r'["{}\[\];]|\\[nt]', " ", match[1]).split()
    call = f"ptx::{re.sub(r'[.:]+', '_', instruction)}({' '.join(listed).replace('%', 'ptx')});"
    return f"{{ {before}{call} {after}}}" + "\n" * match[0].count("\n")


_SECTION = np.dtype(
    {"names": ["type", "offset", "size", "link"], "formats": ["u4", "u8", "u8", "u4"]}
    | {"offsets": [4, 24, 32, 40], "itemsize": 64}
)
_SYMBOL = np.dtype("u4, u1, u1, u2, u8, u8")
_SYMBOL_TABLE, _NO_BITS, _OBJECT = 2, 8, 1


def _open(name):
    emulator()
    path = _library(name).resolve()
    entry = ctypes.cast(ctypes.CDLL(path)[name], ctypes.c_void_p).value
    symbols = [each for each in _symbols(path) if name in each[0]]
    base = entry - next(offset for symbol, _, offset, _ in symbols if symbol == name)

    def spans(wanted):
        return [(base + offset, size) for _, kind, offset, size in symbols if kind == wanted]

    return Compiled(entry, base, spans("shared"), spans("constant"), path.with_suffix(".cpp"))


@cache
def _symbols(path):
    """The name, kind, offset and size of each symbol in an ELF file."""
    image = path.read_bytes()
    start, count = struct.unpack_from("<40xQ12xH", image)
    sections = np.frombuffer(image, _SECTION, count, start)
    (table,) = sections[sections["type"] == _SYMBOL_TABLE]
    names = int(sections[table["link"]]["offset"])
    listed = np.frombuffer(image, _SYMBOL, table["size"] // _SYMBOL.itemsize, table["offset"])
    found = []
    for at, info, _, section, offset, size in listed.tolist():
        kind = "code"
        if info & 15 == _OBJECT and section < count:
            kind = "shared" if sections[section]["type"] == _NO_BITS else "constant"
        found.append((image[names + at : image.index(0, names + at)].decode(), kind, offset, size))
    return found
