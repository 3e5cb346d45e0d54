"""A unit of compilation."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tarry.backends.cpu.llvm.function import Function
from tarry.backends.cpu.llvm.syntax import literal, type_of
from tarry.backends.cpu.target import Target
from tarry.codegen.builder import Value
from tarry.core.dtypes import DType


class Module:
    """Functions, and the tables and declarations that they use."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, Function] = {}
        self._declarations: dict[str, None] = {}
        self._tables: dict[str, str] = {}
        self._routines: dict[object, tuple[str, list[DType]]] = {}

    def function(self, name: str, parameters: Sequence[DType]) -> Function:
        """Pointers are passed as int64."""
        self.functions[name] = Function(self, name, parameters)
        return self.functions[name]

    def declare(self, signature: str) -> None:
        self._declarations[f"declare {signature}"] = None

    def table(self, values: Sequence[float], dtype: DType) -> str:
        elements = ", ".join(f"{type_of(dtype)} {literal(value, dtype)}" for value in values)
        contents = f"[{len(values)} x {type_of(dtype)}] [{elements}]"
        return self._tables.setdefault(contents, f"@table{len(self._tables)}")

    def routine(
        self, body: Callable[..., Sequence[Value]], parameters: Sequence[DType]
    ) -> tuple[str, list[DType]]:
        """The name and result types of `body` as a function that is kept out of line."""
        key = (body, *parameters)
        if key not in self._routines:
            code = self.function(f"routine{len(self.functions)}", parameters)
            code.is_cold = True
            results = body(*code.parameters)
            code.finish(*results)
            self._routines[key] = (code.name, [result.dtype for result in results])
        return self._routines[key]

    def __str__(self) -> str:
        tables = (f"{name} = private constant {text}" for text, name in self._tables.items())
        return "\n".join([*tables, *map(str, self.functions.values()), *self._declarations, ""])

    def close(self) -> str:
        """The text. The functions are in cycles with their values, so they are emptied here."""
        text = str(self)
        for function in self.functions.values():
            vars(function).clear()
        return text
