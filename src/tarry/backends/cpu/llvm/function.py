"""Memory, calls and control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tarry.backends.cpu.llvm.instructions import Instructions
from tarry.backends.cpu.llvm.pointer import Pointer
from tarry.backends.cpu.llvm.syntax import type_of, typed
from tarry.codegen.builder import Operand, Value
from tarry.core.dtypes import DType, int32, int64, uint8

_UNLIKELY = '!prof !{!"branch_weights", i32 1, i32 2000}'


class Function(Instructions):
    """A function that is being written."""

    def look_up(self, table: Sequence[float], dtype: DType, index: Value) -> Value:
        base = Pointer(self, self.module.table(table, dtype), dtype)
        return self.join([(base + each.to(int64)).load() for each in self.split(index)])

    def pointer(self, address: Value, dtype: DType) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {typed(address)} to ptr"), dtype)

    def local_array(self, count: Operand, dtype: DType) -> Pointer:
        """Stack memory, which lasts until the function returns."""
        text = f"alloca i{dtype.bits}, {typed(self.integer(count))}, align 64"
        return Pointer(self, self.assign(text), dtype)

    def call(self, callee: Function | Value, *arguments: Operand) -> Value:
        """Call a function of this module, or one at an address. Its int64 result may be junk."""
        name = (
            f"@{callee.name}" if isinstance(callee, Function) else self.pointer(callee, uint8).name
        )
        listed = ", ".join(typed(self.integer(argument)) for argument in arguments)
        return self.value(f"call i64 {name}({listed})", int64)

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        if self.module.target.is_x86:
            self.module.declare("void @llvm.x86.sse2.pause()")
            self.emit("call void @llvm.x86.sse2.pause()")
        elif self.module.target.is_arm:
            self.module.declare("void @llvm.aarch64.isb(i32)")
            self.emit(f"call void @llvm.aarch64.isb({typed(self.constant(15, int32))})")

    # Control flow. Values that a block changes travel in a list, which the block assigns to.

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def _merge(self, *arrivals: tuple[str, Sequence[Value]]) -> list[Value]:
        blocks = [block for block, _ in arrivals]
        return [
            self.value(self._phi(blocks, values), values[0].dtype, values[0].lanes)
            for values in zip(*(values for _, values in arrivals))
        ]

    @staticmethod
    def _phi(blocks: Sequence[str], values: Sequence[Value]) -> str:
        sources = ", ".join(f"[{value.name}, %{block}]" for block, value in zip(blocks, values))
        return f"phi {type_of(values[0].dtype, values[0].lanes)} {sources}"

    @contextmanager
    def when(
        self, condition: Value, carry: list[Value] | None = None, *, unlikely: bool = False
    ) -> Iterator[None]:
        carry = [] if carry is None else carry
        skipped, body, end = (self._block, list(carry)), self._label(), self._label()
        weights = f", {_UNLIKELY}" if unlikely else ""
        self.emit(f"br {typed(condition)}, label %{body}, label %{end}{weights}")
        self._start(body)
        yield
        taken = (self._block, [self.splat(new, old.lanes) for new, old in zip(carry, skipped[1])])
        self.emit(f"br label %{end}")
        self._start(end)
        carry[:] = self._merge(skipped, taken)

    @contextmanager
    def repeat(self, carry: list[Value]) -> Iterator[list[Value]]:
        """A loop that runs at least once. Its body appends the condition for going on."""
        before, initial, body, end = self._block, list(carry), self._label(), self._label()
        self._preheaders.append([])
        self._hoisted[len(self._lines)] = self._preheaders[-1]
        self.emit(f"br label %{body}")
        self._start(body)
        first_line = len(self._lines)
        current = [self.value("", value.dtype, value.lanes) for value in initial]
        carry[:] = current
        again: list[Value] = []
        yield again
        carry[:] = [self.splat(new, old.lanes) for new, old in zip(carry, initial)]
        for line, values in enumerate(zip(initial, carry), first_line):
            self._lines[line] += self._phi([before, self._block], values)
        self.emit(f"br {typed(again[0])}, label %{body}, label %{end}")
        self._start(end)
        self._preheaders.pop()

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, carry: list[Value] | None = None
    ) -> Iterator[Value]:
        """`for index in range(start, stop, step)`."""
        carry = [] if carry is None else carry
        start, stop = self.integer(start), self.integer(stop)
        with self.when(start < stop, carry):
            state = [start, *carry]
            with self.repeat(state) as again:
                index, *carry[:] = state
                with self._hidden_from_inner_loops(index) as seen:
                    yield seen
                following = self.value(f"add nsw {typed(index)}, {self.integer(step).name}", int64)
                state[:] = [following, *carry]
                again.append(following < stop)
            carry[:] = state[1:]

    @contextmanager
    def _hidden_from_inner_loops(self, index: Value) -> Iterator[Value]:
        """A loop's index, frozen if another loop opens within.

        LLVM rewrites the addresses of innermost loops alone, but is slow to search through terms
        that move with outer ones. It takes `freeze` off an index itself, though not off a copy.
        """
        copy = self.value(f"add {typed(index)}, 0", int64)
        seen = self.value(f"add {typed(copy)}, 0", int64)
        line, before = len(self._lines) - 1, self._loops_closed
        yield seen
        if self._loops_closed > before:
            self._lines[line] = f"  {seen.name} = freeze {typed(copy)}"
        self._loops_closed += 1

    def repeat_while(
        self,
        condition: Callable[..., Value],
        step: Callable[..., Sequence[Value]],
        state: Sequence[Value],
    ) -> Sequence[Value]:
        # A trial step, thrown away, shows whether the step brings in vectors from outside.
        mark, block = len(self._lines), self._block
        lanes = max(value.lanes for value in (*state, condition(*state), *step(*state)))
        del self._lines[mark:]
        self._hoisted = {line: moved for line, moved in self._hoisted.items() if line < mark}
        self._block = block
        carry = [self.splat(value, lanes) for value in state]
        with self.when(self.any_lane(condition(*carry)), carry), self.repeat(carry) as again:
            active = condition(*carry)
            carry[:] = [self.select(active, new, old) for new, old in zip(step(*carry), carry)]
            again.append(self.any_lane(condition(*carry)))
        return carry

    def rarely(
        self,
        condition: Value,
        routine: Callable[..., Sequence[Value]],
        arguments: Sequence[Value],
        otherwise: Sequence[Value],
    ) -> Sequence[Value]:
        name, dtypes = self.module.routine(routine, [argument.dtype for argument in arguments])
        returns = "{" + ", ".join(map(type_of, dtypes)) + "}"
        lanes = max(value.lanes for value in (condition, *arguments, *otherwise))
        results = [self.splat(value, lanes) for value in otherwise]
        with self.when(self.any_lane(condition), results, unlikely=True):
            # As integers: picking one lane of a mask at run time is slow to compile.
            needed = condition.to(int32)
            with (
                self.loop(0, lanes, 1, results) as lane,
                self.when(self.lane(needed, lane).differs(0), results),
            ):
                listed = ", ".join(typed(self.lane(argument, lane)) for argument in arguments)
                packed = self.assign(f"call {returns} @{name}({listed})")
                for k, dtype in enumerate(dtypes):
                    element = self.value(f"extractvalue {returns} {packed}, {k}", dtype)
                    results[k] = self.with_lane(results[k], lane, element)
        return results
