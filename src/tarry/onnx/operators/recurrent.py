"""RNN, GRU and LSTM. A graph has no loops, so each is written out step by step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators import activations
from tarry.onnx.operators.common import along, converted, require_count, require_rank, widened
from tarry.onnx.table import operator
from tarry.onnx.values import Unsupported

Direction = Literal["forward", "reverse", "bidirectional"]
Activation = Callable[[Tensor], Tensor]
State = Sequence[Tensor]

# Time and memory to import grow with the length, so a longer sequence is refused.
LONGEST = 4096


def _affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def _scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return alpha * ty.tanh(beta * x)


# Each with the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "affine": (_affine, ("alpha", "beta")),
    "elu": (activations.elu, ("alpha",)),
    "hardsigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "leakyrelu": (activations.leaky_relu, ("alpha",)),
    "relu": (ty.relu, ()),
    "scaledtanh": (_scaled_tanh, ("alpha", "beta")),
    "sigmoid": (ty.sigmoid, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (activations.softsign, ()),
    "tanh": (ty.tanh, ()),
    "thresholdedrelu": (activations.thresholded_relu, ("alpha",)),
}


def _functions(
    names: list[str], alphas: list[float] | None, betas: list[float] | None
) -> list[Activation]:
    """Only a function that has a parameter takes the next value given for it."""
    given = {"alpha": list(alphas or ()), "beta": list(betas or ())}
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(f"the activation {name!r}")
        function, parameters = _ACTIVATIONS[name.lower()]
        values = {each: given[each].pop(0) for each in parameters if given[each]}
        functions.append(functools.partial(function, **values))
    return functions


class _Pass(NamedTuple):
    """What the steps in one direction share."""

    number: int
    weight: Tensor
    """For the hidden state, as `(hidden, gates * hidden)`."""
    bias: Tensor
    functions: list[Activation]
    clip: float | None

    def gate(self, which: int, x: Tensor) -> Tensor:
        return self.functions[which](x if self.clip is None else ty.clip(x, -self.clip, self.clip))


Step = Callable[[_Pass, Tensor, State], State]


class _Layer(NamedTuple):
    """The attributes that all three operators have."""

    gates: int
    functions: list[Activation]
    clip: float | None
    direction: Direction
    hidden_size: int | None
    layout: int

    def run(
        self,
        step: Step,
        x: Tensor,
        weights: tuple[Tensor, Tensor, Tensor | None],
        lengths: Tensor | None,
        initial: Sequence[Tensor | None],
    ) -> tuple[Tensor, ...]:
        """Every hidden state, and then the last value of each part of the state."""
        weight, recurrence, bias = weights
        for name, each in (("X", x), ("W", weight), ("R", recurrence)):
            require_rank(name, each, 3)
        dtype, x = x.dtype, widened(self._time_first(x))
        count, hidden = _count(self.direction), self.hidden_size or recurrence.shape[2]
        if recurrence.shape != (count, self.gates * hidden, hidden):
            wanted = (count, self.gates * hidden, hidden)
            raise ty.ShapeError(f"R has shape {recurrence.shape}, and needs {wanted}")
        if int(x.shape[0]) > LONGEST:
            raise Unsupported(f"a sequence of more than {LONGEST} steps")
        shape = (count, 2, self.gates * hidden)
        biases = ty.zeros(shape, x.dtype) if bias is None else ty.reshape(widened(bias), shape)
        zeros = ty.zeros((count, x.shape[1], hidden), x.dtype)
        starts = [zeros if each is None else widened(self._time_first(each)) for each in initial]
        share, results = len(self.functions) // count, []
        for k in range(count):
            functions = self.functions[k * share : (k + 1) * share]
            shared = _Pass(k, widened(recurrence[k]).T, biases[k, 1], functions, self.clip)
            # What the inputs add to the gates is one product for all the steps.
            inputs = x @ widened(weight[k]).T + biases[k, 0]
            state = [each[k] for each in starts]
            is_reversed = k == 1 or self.direction == "reverse"
            results.append(_unrolled(step, shared, inputs, state, lengths, is_reversed))
        history, *finals = (converted(ty.stack(each, axis=-3), dtype) for each in zip(*results))
        history = ty.moveaxis(history, 2, 0) if self.layout else history
        return history, *map(self._time_first, finals)

    def _time_first(self, x: Tensor) -> Tensor:
        return ty.moveaxis(x, 0, 1) if self.layout else x


def _count(direction: Direction) -> int:
    return 2 if direction == "bidirectional" else 1


def _unrolled(
    step: Step, shared: _Pass, inputs: Tensor, state: State, lengths: Tensor | None, backward: bool
) -> list[Tensor]:
    """Past its length, a sequence keeps its state and shows zeros."""
    order, shown = -1 if backward else 1, []
    ends = None if lengths is None else along(lengths, 0, 2)
    for time in range(inputs.shape[0])[::order]:
        new = step(shared, inputs[time], state)
        state = new if ends is None else [ty.where(time < ends, a, b) for a, b in zip(new, state)]
        shown.append(new[0] if ends is None else ty.where(time < ends, new[0], 0))
    if ends is not None:
        state = [ty.where(ends > 0, each, 0) for each in state]
    return [ty.stack(shown[::order]) if shown else state[0][None][:0], *state]


def _names(given: list[str] | None, usual: list[str], direction: Direction) -> list[str]:
    names = given or usual * _count(direction)
    require_count("activations", names, len(usual) * _count(direction))
    return names


@operator("RNN", 7, 22)
def rnn(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    /,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    def step(shared: _Pass, inputs: Tensor, state: State) -> State:
        return [shared.gate(0, inputs + state[0] @ shared.weight + shared.bias)]

    # The specification's default lists two, even for one direction.
    names = _names(activations and activations[: _count(direction)], ["Tanh"], direction)
    functions = _functions(names, activation_alpha, activation_beta)
    layer = _Layer(1, functions, clip, direction, hidden_size, layout)
    return layer.run(step, x, (weight, recurrence, bias), lengths, [hidden])


@operator("GRU", 7, 22)
def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    /,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    def step(shared: _Pass, inputs: Tensor, state: State) -> State:
        (old,) = state
        cut = 2 * old.shape[1]
        width = None if linear_before_reset else cut
        sums = old @ shared.weight[:, :width] + shared.bias[:width]
        update, reset = ty.split(shared.gate(0, inputs[:, :cut] + sums[:, :cut]), 2, axis=1)
        if linear_before_reset:
            recalled = reset * sums[:, cut:]
        else:
            recalled = (reset * old) @ shared.weight[:, cut:] + shared.bias[cut:]
        return [(1 - update) * shared.gate(1, inputs[:, cut:] + recalled) + update * old]

    names = _names(activations, ["Sigmoid", "Tanh"], direction)
    functions = _functions(names, activation_alpha, activation_beta)
    layer = _Layer(3, functions, clip, direction, hidden_size, layout)
    return layer.run(step, x, (weight, recurrence, bias), lengths, [hidden])


@operator("LSTM", 7, 22)
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    /,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    def step(shared: _Pass, inputs: Tensor, state: State) -> State:
        old, memory = state
        # In order: the input, output and forget gates, and the candidate.
        sums = ty.split(inputs + old @ shared.weight + shared.bias, 4, axis=1)

        def gate(which: int, seen: Tensor) -> Tensor:
            if peepholes is None:
                return shared.gate(0, sums[which])
            return shared.gate(0, sums[which] + ty.split(peepholes[shared.number], 3)[which] * seen)

        admitted = gate(0, memory)
        kept = 1 - admitted if input_forget else gate(2, memory)
        memory = kept * memory + admitted * shared.gate(1, sums[3])
        return [gate(1, memory) * shared.functions[2](memory), memory]

    names = _names(activations, ["Sigmoid", "Tanh", "Tanh"], direction)
    functions = _functions(names, activation_alpha, activation_beta)
    layer = _Layer(4, functions, clip, direction, hidden_size, layout)
    return layer.run(step, x, (weight, recurrence, bias), lengths, [hidden, cell])
