"""The base of layers and models: a tree of named tensors with a `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, Protocol, Self, TypeVar

import tarry as ty

# How many keys of one kind an error lists before it only counts them.
KEYS_SHOWN = 5

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", covariant=True)


class _HasForward(Protocol[Arguments, Result]):
    """Lets a type checker give a module's call the signature of its `forward`."""

    def forward(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...


class KeyReport(NamedTuple):
    """The names that `load_state_dict` could not pair up."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A layer or a model. Subclass it, assign tensors and modules, and define `forward`.

    Every tensor in an attribute is a parameter, also inside lists, tuples, dicts and other
    modules, unless the attribute's name starts with an underscore or it is a registered buffer.

    >>> from tarry import nn
    >>> class Scale(nn.Module):
    ...     def __init__(self):
    ...         self.weight = ty.asarray([2.0, 3.0])
    ...     def forward(self, x):
    ...         return x * self.weight
    >>> Scale()(ty.ones(2)).tolist()
    [2.0, 3.0]
    """

    __tarry_tree__ = True

    # Defaults on the class, so that a subclass need not call `super().__init__()`.
    training: bool = True
    _frozen: bool = False
    _buffers: tuple[str, ...] = ()
    _optional: tuple[str, ...] = ()
    """Attributes that a state dict may lack."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def __call__(
        self: _HasForward[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return self.forward(*args, **kwargs)

    def named_parameters(self, *, frozen: bool = True) -> Iterator[tuple[str, ty.Tensor]]:
        """Each parameter itself, under its dotted name. A tied one comes once, under its first.

        `frozen=False` leaves out the frozen ones.

        >>> from tarry import nn
        >>> [(name, x.shape) for name, x in nn.Sequential(nn.Linear(2, 3)).named_parameters()]
        [('0.weight', (3, 2)), ('0.bias', (3,))]
        """
        for slots in self._slots_by_tensor():
            if not any(slot.is_buffer or (slot.owner._frozen and not frozen) for slot in slots):
                yield slots[0].name, slots[0].value

    def parameters(self, *, frozen: bool = True) -> Iterator[ty.Tensor]:
        """The tensors of `named_parameters`.

        >>> from tarry import nn
        >>> sum(x.size for x in nn.Linear(2, 3).parameters())
        9
        """
        return (x for _, x in self.named_parameters(frozen=frozen))

    def register_buffer(self, name: str, tensor: ty.Tensor | None) -> None:
        """Set an attribute that is saved and loaded with the parameters, but is never trained.

        >>> from tarry import nn
        >>> layer = nn.RMSNorm(2)
        >>> layer.register_buffer("calls", ty.asarray(0))
        >>> list(layer.state_dict()), list(dict(layer.named_parameters()))
        (['weight', 'calls'], ['weight'])
        """
        if not isinstance(name, str) or not name.isidentifier():
            raise ty.ArgumentError(f"a buffer's name is that of an attribute, not {name!r}")
        if hasattr(Module, name):
            raise ty.ArgumentError(f"a buffer cannot be named {name!r}, which every module uses")
        setattr(self, name, None if tensor is None else ty.asarray(tensor))
        if name not in self._buffers:
            self._buffers = (*self._buffers, name)

    def named_buffers(self) -> Iterator[tuple[str, ty.Tensor]]:
        """Each registered buffer itself, under its dotted name.

        >>> from tarry import nn
        >>> [name for name, _ in nn.BatchNorm1d(2).named_buffers()]
        ['running_mean', 'running_var', 'num_batches_tracked']
        """
        for slots in self._slots_by_tensor():
            if any(slot.is_buffer for slot in slots):
                yield slots[0].name, slots[0].value

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, named "", and each one inside it. A shared one comes once.

        >>> from tarry import nn
        >>> [name for name, _ in nn.Sequential(nn.Linear(1, 1), nn.ReLU()).named_modules()]
        ['', '0', '1']
        """
        found: dict[int, tuple[str, Module]] = {id(self): ("", self)}
        for slot in _walk(self):
            if isinstance(slot.value, Module):
                found.setdefault(id(slot.value), (slot.name, slot.value))
        return iter(found.values())

    def state_dict(self) -> dict[str, ty.Tensor]:
        """A snapshot of the parameters and buffers, under all their names. Only a write copies.

        >>> from tarry import nn
        >>> norm = nn.RMSNorm(2)
        >>> state = norm.state_dict()
        >>> norm.weight *= 5
        >>> state["weight"].tolist()
        [1.0, 1.0]
        """
        tensors = {slot.name: slot.value for slot in _walk(self) if slot.is_tensor}
        copies = {id(x): ty.asarray(x, copy=True) for x in tensors.values()}
        return {name: copies[id(x)] for name, x in tensors.items()}

    def load_state_dict(
        self, state: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> KeyReport:
        """Write tensors or arrays into the parameters and buffers of the same names, in place.

        One error lists every misshapen key and, if `strict`, every missing and unexpected one;
        nothing is written then. A tied parameter needs only one of its names. With `assign`, the
        parameters are replaced instead, and take on the values' dtype, storage and device.

        >>> from tarry import nn
        >>> layer = nn.Linear(2, 1)
        >>> layer.load_state_dict({"weight": ty.asarray([[1.0, 2.0]])}, strict=False)
        KeyReport(missing_keys=['bias'], unexpected_keys=[])
        >>> layer.weight.tolist()
        [[1.0, 2.0]]
        """
        if not isinstance(state, Mapping):
            raise ty.DTypeError(
                f"load_state_dict takes a mapping from names to tensors, not {type(state).__name__}"
            )
        groups = self._slots_by_tensor()
        known = {slot.name for slots in groups for slot in slots}
        report = KeyReport([], [name for name in state if name not in known])
        problems: dict[str, list[str]] = {"misshapen": [], "mistyped": [], "tied but unequal": []}
        writes = []
        for slots in groups:
            target = slots[0].value
            # Copies, because a value may itself be a parameter that is about to be overwritten.
            device = None if assign else target.device
            given = {
                slot.name: ty.asarray(state[slot.name], device=device, copy=True)
                for slot in slots
                if slot.name in state
            }
            if not given:
                if slots[0].key not in slots[0].owner._optional:
                    report.missing_keys.append(slots[0].name)
            elif problem := _mismatch(target, given):
                problems[problem[0]].append(problem[1])
            else:
                writes.append((slots, next(iter(given.values()))))

        if strict:
            problems["missing"] = list(map(repr, report.missing_keys))
            problems["unexpected"] = list(map(repr, report.unexpected_keys))
        if lines := [f"  {kind}: {_listing(keys)}" for kind, keys in problems.items() if keys]:
            heading = f"the weights do not fit this {type(self).__name__}"
            raise ty.ModelError("\n".join([heading, *lines]))

        for slots, value in writes:
            if assign:
                for slot in slots:
                    slot.replace(value)
            else:
                slots[0].value[...] = value
        return report

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and all inside it.

        >>> from tarry import nn
        >>> nn.Linear(1, 1).eval().train().training
        True
        """
        for _, module in self.named_modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """The same as `train(False)`. Unlike `Tensor.eval`, it computes nothing.

        >>> from tarry import nn
        >>> nn.Sequential(nn.Linear(1, 1)).eval()[0].training
        False
        """
        return self.train(False)

    def freeze(self) -> Self:
        """Mark the parameters of this module, and of all inside it, as not to be trained.

        >>> from tarry import nn
        >>> model = nn.Sequential(nn.RMSNorm(2).freeze(), nn.RMSNorm(2))
        >>> [name for name, _ in model.named_parameters(frozen=False)]
        ['1.weight']
        """
        for _, module in self.named_modules():
            module._frozen = True
        return self

    def unfreeze(self) -> Self:
        """Undo `freeze`, on this module and all inside it.

        >>> from tarry import nn
        >>> [name for name, _ in nn.RMSNorm(2).freeze().unfreeze().named_parameters(frozen=False)]
        ['weight']
        """
        for _, module in self.named_modules():
            module._frozen = False
        return self

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__}("]
        for slot in _walk(self):
            indent = "  " * (slot.name.count(".") + 1)
            if slot.is_tensor:
                lines.append(f"{indent}{slot.key}: {slot.value.dtype}{list(slot.value.shape)}")
            elif not isinstance(slot.value, list | tuple | dict) or slot.value:
                lines.append(f"{indent}{slot.key}: {type(slot.value).__name__}")
        return "\n".join([*lines, ")"]) if len(lines) > 1 else f"{lines[0]})"

    def _slots_by_tensor(self) -> list[list[_Slot]]:
        groups: dict[int, list[_Slot]] = {}
        for slot in _walk(self):
            if slot.is_tensor:
                groups.setdefault(id(slot.value), []).append(slot)
        return list(groups.values())


class _Slot(NamedTuple):
    """A place in a module's tree, and what is in it."""

    name: str
    key: Any
    value: Any
    parent: _Slot | None
    owner: Module

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, ty.Tensor)

    @property
    def is_buffer(self) -> bool:
        is_attribute = self.parent is not None and self.parent.value is self.owner
        return is_attribute and self.key in self.owner._buffers

    def current(self) -> Any:
        """What is in the place now: replacing an item of a tuple replaces the tuple."""
        if self.parent is None:
            return self.value
        holder = self.parent.current()
        return _uncompiled((vars(holder) if isinstance(holder, Module) else holder)[self.key])

    def replace(self, value: Any) -> None:
        assert self.parent is not None
        holder = self.parent.current()
        if isinstance(holder, Module):
            setattr(holder, self.key, value)
        elif isinstance(holder, tuple):
            items = [*holder[: self.key], value, *holder[self.key + 1 :]]
            self.parent.replace(getattr(holder, "_make", tuple)(items))
        else:
            holder[self.key] = value

    def is_within(self, value: object) -> bool:
        slot: _Slot | None = self
        while slot is not None and slot.value is not value:
            slot = slot.parent
        return slot is not None


def _walk(root: Module) -> Iterator[_Slot]:
    """The tensors, modules and containers below `root`, depth first in order of assignment."""
    pending = _children(_Slot("", None, root, None, root))
    while pending:
        slot = pending.pop()
        yield slot
        pending += _children(slot)


def _uncompiled(value: Any) -> Any:
    """The module that `ty.compile` made this of, or else the value itself."""
    inner = inspect.unwrap(value) if callable(value) else value
    return inner if isinstance(inner, Module) else value


def _children(slot: _Slot) -> list[_Slot]:
    """The slots directly inside this one, last first. A reference back up the tree is skipped."""
    holder, owner = slot.value, slot.owner
    items: list[tuple[Any, Any]] = []
    if isinstance(holder, Module):
        items = [
            (key, value)
            for key, value in vars(holder).items()
            if not key.startswith("_") or key in holder._buffers
        ]
        owner = holder
    elif isinstance(holder, dict):
        items = list(holder.items())
    elif isinstance(holder, list | tuple):
        items = list(enumerate(holder))
    items = [(key, _uncompiled(value)) for key, value in items]
    prefix = f"{slot.name}." if slot.parent else ""
    return [
        _Slot(f"{prefix}{key}", key, value, slot, owner)
        for key, value in reversed(items)
        if isinstance(value, (ty.Tensor, Module, dict, list, tuple)) and not slot.is_within(value)
    ]


def _mismatch(target: ty.Tensor, given: Mapping[str, ty.Tensor]) -> tuple[str, str] | None:
    """Why these values, one for each of its names, cannot go into a parameter."""
    for name, value in given.items():
        if value.shape != target.shape:
            return "misshapen", f"{name!r} has shape {value.shape} but should have {target.shape}"
        if ty.isdtype(value.dtype, "real floating") != ty.isdtype(target.dtype, "real floating"):
            return "mistyped", f"{name!r} is {value.dtype} but should be {target.dtype}"
    (first_name, first), *others = given.items()
    for name, value in others:
        if not ty.all((value == first) | ((value != value) & (first != first))):
            return "tied but unequal", f"{first_name!r} and {name!r}"
    return None


def _listing(keys: Sequence[str]) -> str:
    rest = f" and {len(keys) - KEYS_SHOWN} more" if len(keys) > KEYS_SHOWN else ""
    return ", ".join(keys[:KEYS_SHOWN]) + rest
