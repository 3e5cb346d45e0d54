"""The typed builder for LLVM IR. No other package spells out LLVM's syntax."""

from tarry.backends.cpu.llvm.function import Function
from tarry.backends.cpu.llvm.module import Module
from tarry.backends.cpu.llvm.pointer import Pointer

__all__ = ["Function", "Module", "Pointer"]
