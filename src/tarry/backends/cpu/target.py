"""The processor that code is generated for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite.binding as llvm

from tarry.core.dtypes import DType


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    """LLVM's list, such as `+avx2,-avx512f`."""
    vector_bits: int

    @cached_property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @cached_property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @cached_property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    @cached_property
    def has_float16_conversion(self) -> bool:
        return self.is_arm or self.has("f16c")

    def masks(self, dtype: DType) -> bool:
        """Whether it loads and stores chosen lanes of a vector in one instruction."""
        is_maskable = self.has("avx512bw") or (self.has("avx2") and dtype.itemsize >= 4)
        return is_maskable and not dtype.is_packed

    @cached_property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or self.has("avx512f") else 16


@cache
def host_target() -> Target:
    """This machine, with the features that the operating system has enabled.

    They are always spelled out: a processor's name implies some that a hypervisor may hide.
    """
    features = llvm.get_host_cpu_features()
    bits = 512 if features.get("avx512bw") else 256 if features.get("avx2") else 128
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), bits)
