"""How fast the processor can move bytes and multiply, on every core at once.

The probes are bare loops in LLVM IR that share nothing with Tarry's scheduler, code generator or
thread pool: a slow Tarry cannot lower its own bar. Each rate is the best that any probe reached.
"""

import ctypes
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

# Far more than a core's share of any cache.
MEMORY_FOOTPRINT = 1 << 29
ATTEMPTS = 5
# Both keep an attempt to a few milliseconds, far longer than it takes to start the threads.
ATTEMPT_BYTES = 1 << 27
ATTEMPT_STEPS = 1 << 22
PAGE = 4096
VECTORS_PER_STEP = 4


class Probe(NamedTuple):
    kind: str
    """What it does: read, write or copy."""
    streams: int = 1
    """The prefetchers of some processors need several streams to saturate memory."""
    bypasses_cache: bool = False


PROBES = [
    *(Probe("read", streams) for streams in (1, VECTORS_PER_STEP)),
    *(
        Probe(kind, streams, bypasses_cache)
        for kind, streams in [("write", 1), ("copy", 1), ("copy", VECTORS_PER_STEP)]
        for bypasses_cache in (False, True)
    ),
]


def _traffic(probe: Probe, width: int) -> str:
    """`probe(source, destination, size, passes)`. Volatile accesses cannot be left out."""
    vector = f"<{width // 8} x i64>"
    hint = ", !nontemporal !{i32 1}" if probe.bypasses_cache else ""
    body = []
    for k in range(VECTORS_PER_STEP):
        stream, place = k % probe.streams, k // probe.streams
        value = "splat (i64 1)" if probe.kind == "write" else f"%value{k}"
        body += [
            f"%stream{k} = mul i64 %length, {stream}",
            f"%start{k} = add i64 %stream{k}, {place * width}",
            f"%offset{k} = add i64 %start{k}, %position",
            f"%from{k} = getelementptr i8, ptr %source, i64 %offset{k}",
            f"%to{k} = getelementptr i8, ptr %destination, i64 %offset{k}",
        ]
        if probe.kind != "write":
            body.append(f"{value} = load volatile {vector}, ptr %from{k}, align {width}")
        if probe.kind != "read":
            body.append(f"store volatile {vector} {value}, ptr %to{k}, align {width}{hint}")
    lines = "\n".join(body)
    return f"""
        define void @probe(ptr %source, ptr %destination, i64 %size, i64 %passes) {{
        entry:
          %length = udiv i64 %size, {probe.streams}
          br label %pass
        pass:
          %left = phi i64 [%passes, %entry], [%fewer, %passed]
          br label %step
        step:
          %position = phi i64 [0, %pass], [%next, %step]
          {lines}
          %next = add i64 %position, {VECTORS_PER_STEP // probe.streams * width}
          %within = icmp ult i64 %next, %length
          br i1 %within, label %step, label %passed
        passed:
          %fewer = sub i64 %left, 1
          %again = icmp ne i64 %fewer, 0
          br i1 %again, label %pass, label %done
        done:
          ret void
        }}"""


def _arithmetic(element: str, lanes: int, chains: int) -> str:
    """`probe(source, destination, unused, steps)`: independent multiply-adds in registers."""
    vector = f"<{lanes} x {element}>"
    intrinsic = f"{vector} @llvm.fmuladd.v{lanes}{'f32' if element == 'float' else 'f64'}"

    def each(line: str) -> str:
        return "\n".join(line.replace("#", str(chain)) for chain in range(chains))

    return f"""
        declare {intrinsic}({vector}, {vector}, {vector})
        define void @probe(ptr %source, ptr %destination, i64 %unused, i64 %steps) {{
        entry:
          %factor = load volatile {vector}, ptr %source
          {each(f"%first# = load volatile {vector}, ptr %source")}
          br label %step
        step:
          %left = phi i64 [%steps, %entry], [%fewer, %step]
          {each(f"%sum# = phi {vector} [%first#, %entry], [%next#, %step]")}
          {each(f"%next# = call {intrinsic}({vector} %factor, {vector} %factor, {vector} %sum#)")}
          %fewer = sub i64 %left, 1
          %again = icmp ne i64 %fewer, 0
          br i1 %again, label %step, label %done
        done:
          {each(f"store volatile {vector} %next#, ptr %destination")}
          ret void
        }}"""


class Loop:
    """A probe compiled for this processor. Calling it releases the GIL."""

    def __init__(self, ir: str) -> None:
        # Not at the top: every worker imports this module, and Tarry's must pay for LLVM itself.
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
        )
        module = llvm.parse_assembly(ir)
        module.verify()
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
        self._function = signature(self._engine.get_function_address("probe"))

    def __call__(self, *arguments: int) -> None:
        self._function(*arguments)


def pages(size: int) -> np.ndarray:
    """Aligned zeros. They are written, since untouched pages all share one page of memory."""
    memory = np.full(size + PAGE, 0, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:size]


class Processor:
    def __init__(self, cores: int) -> None:
        import llvmlite.binding as llvm

        features = llvm.get_host_cpu_features()
        self._cores = cores
        self._width = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
        # Enough sums to hide the latency of every unit, and few enough to stay in registers.
        self._chains = 12 if features.get("sse2") and self._width < 64 else 24
        self._loops = {probe: Loop(_traffic(probe, self._width)) for probe in PROBES}

    def multiply_adds(self, dtype: str) -> float:
        """Multiply-adds a second."""
        lanes = self._width // np.dtype(dtype).itemsize
        loop = Loop(_arithmetic("float" if dtype == "float32" else "double", lanes, self._chains))
        memory = pages(PAGE)
        call = (memory.ctypes.data, memory.ctypes.data + PAGE // 2, 0, ATTEMPT_STEPS)
        seconds = self._fastest(loop, [call] * self._cores, 4 * ATTEMPTS)
        return self._cores * ATTEMPT_STEPS * self._chains * lanes / seconds

    def bandwidths(self, footprint: int) -> dict[str, float]:
        """Bytes read or written a second, in repeated passes over `footprint` bytes."""
        half = max(1, footprint // (2 * self._cores * PAGE)) * PAGE
        shares = [pages(2 * half) for _ in range(self._cores)]
        total = 2 * half * self._cores
        passes = max(1, ATTEMPT_BYTES // total)
        rates: dict[str, float] = {}
        for probe, loop in self._loops.items():
            offset, size = (half, half) if probe.kind == "copy" else (0, 2 * half)
            calls = [(x.ctypes.data, x.ctypes.data + offset, size, passes) for x in shares]
            rate = total * passes / self._fastest(loop, calls, ATTEMPTS)
            rates[probe.kind] = max(rate, rates.get(probe.kind, 0))
        return rates

    @staticmethod
    def _fastest(loop: Loop, calls: Sequence[tuple[int, ...]], attempts: int) -> float:
        """The least seconds from the first thread's start to the last one's end."""
        barrier = threading.Barrier(len(calls))

        def spans(arguments: tuple[int, ...]) -> list[tuple[float, float]]:
            found = []
            for _ in range(attempts):
                barrier.wait()
                start = time.perf_counter()
                loop(*arguments)
                found.append((start, time.perf_counter()))
            return found

        with ThreadPoolExecutor(len(calls)) as threads:
            by_attempt = zip(*threads.map(spans, calls))
        return min(max(end for _, end in x) - min(start for start, _ in x) for x in by_attempt)


def memory_seconds(read: int, written: int, bandwidths: dict[str, float]) -> float:
    """The time to copy the lesser number of bytes, and to read or write the rest."""
    copied = min(read, written)
    return (
        2 * copied / bandwidths["copy"]
        + (read - copied) / bandwidths["read"]
        + (written - copied) / bandwidths["write"]
    )
