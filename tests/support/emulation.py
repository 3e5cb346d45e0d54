"""Run the CPU back end's programs on aarch64, under qemu-user.

Everything up to the object code is the real back end, and the real driver reads the real table.
Only loading and calling are replaced: they happen in a guest process, which is sent a copy of the
memory that a program uses.
"""

import ctypes
import hashlib
import os
import shutil
import struct
import subprocess
from array import array
from pathlib import Path

from tarry.backends.cpu import driver, jit
from tarry.backends.cpu.driver import Shared, Worker
from tarry.core.pool import ALIGNMENT

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
SYSTEM_ROOT = "/usr/aarch64-linux-gnu"
CALL, WRITE, READ = range(3)


def is_installed():
    return all(
        [shutil.which(COMPILER), shutil.which(EMULATOR), Path(SYSTEM_ROOT, "include").exists()]
    )


def build_guest(folder):
    program, source = folder / "guest", Path(__file__).with_name("guest.c")
    subprocess.run([COMPILER, "-pthread", source, "-o", program, "-ldl"], check=True)
    return program


class Guest:
    """An emulated process. It never frees memory, so each test has its own."""

    def __init__(self, program, cpu):
        self._folder = program.parent
        self._process = subprocess.Popen(
            [EMULATOR, "-cpu", cpu, "-L", SYSTEM_ROOT, program],
            cwd=self._folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        exports = struct.unpack("5q", self._receive(5 * 8))
        self._dlopen, self._dlsym, self._allocate, self.start_thread, self.doze = exports

    def close(self):
        with self._process:
            self._process.kill()

    def call(self, function, *arguments):
        self._send(CALL, function, *arguments)
        return struct.unpack("q", self._receive(8))[0]

    def place(self, data):
        address = self.call(self._allocate, ALIGNMENT, -(-len(data) // ALIGNMENT) * ALIGNMENT)
        self._send(WRITE, address, len(data), data=data)
        return address

    def read(self, address, size):
        self._send(READ, address, size)
        return self._receive(size)

    def load(self, code, names):
        path = self._folder / f"{hashlib.sha256(code).hexdigest()}.so"
        if not path.exists():
            path.with_suffix(".o").write_bytes(code)
            # Without libgcc, whose helpers a Python process need not export either.
            flags = ["-shared", "-nostdlib", "-Wl,--no-undefined", "-lc", "-lm"]
            subprocess.run([COMPILER, path.with_suffix(".o"), *flags, "-o", path], check=True)
        handle = self.call(self._dlopen, self.place(bytes(path) + b"\0"), os.RTLD_NOW)
        assert handle, f"the guest cannot load {path}"
        return {x: self.call(self._dlsym, handle, self.place(x.encode() + b"\0")) for x in names}

    def _send(self, *words, data=b""):
        self._process.stdin.write(struct.pack("7q", *words, *[0] * (7 - len(words))) + data)
        self._process.stdin.flush()

    def _receive(self, size):
        data = self._process.stdout.read(size)
        assert len(data) == size, f"the guest ended with status {self._process.wait()}"
        return data


class GuestLibrary:
    """Takes the place of `jit.Library`."""

    def __init__(self, guest, code, *names):
        self.addresses = guest.load(code, names)


class GuestPool:
    """Takes the place of `pool.Pool`, with one worker. `blocks` has host memory by address."""

    threads = 2

    def __init__(self, guest, target, blocks):
        self._guest, self._blocks = guest, blocks
        self.programs_run = 0
        code = jit.object_code(str(driver.generate(target)), target)
        self._driver = guest.load(code, [driver.RUN, driver.WORKER])
        fields = array("q", [0] * Shared.WORKERS + [0] * self.threads * Worker.SIZE)
        fields[Shared.ACQUIRE] = fields[Shared.RELEASE] = guest.doze
        self._address = guest.place(fields.tobytes())
        record = array("q", [0] * Worker.SIZE)
        record[Worker.POOL], record[Worker.NUMBER] = self._address, 1
        thread, worker = guest.place(bytes(8)), self._driver[driver.WORKER]
        guest.call(guest.start_thread, thread, 0, worker, guest.place(record.tobytes()))

    def run(self, table, frame):
        guest, words = self._guest, array("q", frame)
        used = [self._blocks[word] for word in set(words) if word in self._blocks]
        moved = {x.address: guest.place(ctypes.string_at(x.address, x.capacity)) for x in used}
        relocated = array("q", (moved.get(word, word) for word in words))
        arguments = self._address, guest.place(table), guest.place(relocated.tobytes())
        position = 1
        while position != driver.FINISHED:
            position = guest.call(self._driver[driver.RUN], *arguments, position, 1 << 29)
        for x in used:
            ctypes.memmove(x.address, guest.read(moved[x.address], x.capacity), x.capacity)
        self.programs_run += 1
