"""What optimisers share: groups of parameters, the learning rate, and state that can be saved."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import tarry as ty
from tarry.nn import Module
from tarry.optim.names import kept, leaves, listing, named_tensors, working_dtype

STATE_FORMAT = "tarry.optim"
STATE_VERSION = 1
UNROUNDED = "unrounded"
"""The slot for the value of a parameter that is stored too narrowly for small steps to move it."""

State = dict[str, ty.Tensor]
Update = Callable[[int, ty.Tensor, ty.Tensor, State], ty.Tensor]
"""From a parameter's place in its group, its value, its gradient and its state to its new value."""


def checked_number(name: str, value: Any, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ty.DTypeError(f"{name} is a number, not {type(value).__name__}")
    if not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ty.ArgumentError(f"{name} must be 0 or more and {limit}, not {value}")
    return float(value)


def _apply(
    rule: Callable[[ty.Tensor, ty.Tensor, Mapping[str, Any]], Update],
    lr: ty.Tensor,
    lr_scale: float,
    steps: ty.Tensor,
    settings: Mapping[str, Any],
    entries: list[tuple[ty.Tensor, ty.Tensor, State] | None],
) -> None:
    """One step of a group. Each entry is a parameter, its gradient and its state, or None."""
    takes_part = [entry is not None for entry in entries]
    steps += 1 if all(takes_part) else ty.asarray(takes_part, ty.int64, device=steps.device)
    update = rule(lr * lr_scale, steps, settings)
    # Last first, which is the order that the backward pass has their gradients ready in.
    for place, entry in reversed(list(enumerate(entries))):
        if entry is not None:
            x, gradient, state = entry
            value, gradient = (each.astype(working_dtype(x), copy=False) for each in (x, gradient))
            if UNROUNDED in state:
                # Where it no longer rounds to the parameter, something else has written to that.
                unrounded = state[UNROUNDED]
                is_current = unrounded.astype(x.storage_dtype).astype(value.dtype) == value
                value = ty.where(is_current, unrounded, value)
                x[...] = unrounded[...] = update(place, value, gradient, state)
            else:
                x[...] = update(place, value, gradient, state)


class Group:
    """Parameters that share settings."""

    __tarry_tree__ = True

    def __init__(
        self, holder: Any, state: dict[str, State], lr_scale: float, settings: dict[str, Any]
    ) -> None:
        """`holder` is the module or container that has a parameter for each name in `state`."""
        self.holder, self.state, self.lr_scale, self.settings = holder, state, lr_scale, settings
        device = next(iter(self.parameters().values())).device
        # A count for each, since a parameter without a gradient sits a step out.
        self.steps = ty.zeros(len(state), dtype=ty.int64, device=device)
        # So that a step outside `ty.compile` does not record a dozen operations for each parameter.
        self.apply = ty.compile(_apply)

    def parameters(self) -> dict[str, ty.Tensor]:
        """Looked up anew, or a step would go on moving a tensor that has been replaced."""
        found = named_tensors(self.holder, frozen=True)
        return {name: x for name, x in found.items() if name in self.state}


class Optimizer:
    """The base of `SGD` and `AdamW`.

    `params` is a module, a nested container of tensors, or a list of groups. A group is a dict
    with some named parameters under "params", and any settings in which it differs. Parameters
    that are frozen at this point are left out.

    >>> from tarry import nn, optim
    >>> layer = nn.Linear(2, 2)
    >>> groups = [
    ...     {"params": {"weight": layer.weight}},
    ...     {"params": {"bias": layer.bias}, "weight_decay": 0.0},
    ... ]
    >>> isinstance(optim.AdamW(groups, lr=0.01), optim.Optimizer)
    True
    """

    __tarry_tree__ = True
    _name: ClassVar[str]
    """What saved state calls the algorithm."""

    def __init__(self, params: Any, lr: float, defaults: dict[str, Any]) -> None:
        lr = checked_number("lr", lr)
        is_grouped = isinstance(params, (list, tuple)) and any(map(_is_group, params))
        groups = [
            self._group(each, lr, defaults)
            for each in (params if is_grouped else [{"params": params}])
        ]
        self._groups = [group for group in groups if group is not None]
        if not self._groups:
            raise ty.ArgumentError(
                f"there is no parameter to optimise in this {type(params).__name__}: that takes a "
                "tensor of floats that is not frozen"
            )
        _require_distinct(self._groups)
        self._lr = ty.asarray(lr, ty.float64, device=self._groups[0].steps.device)
        # Left pending, each would be part of the first step, which would be another program.
        ty.eval(self)

    def _group(self, given: Any, lr: float, defaults: dict[str, Any]) -> Group | None:
        if not _is_group(given):
            raise ty.DTypeError('in a list of groups, each must be a dict with the key "params"')
        if unknown := [key for key in given if key not in ("params", "lr", *defaults)]:
            raise ty.ArgumentError(
                f"a group of {self._name} has no setting {listing(unknown)}: "
                f"use {listing(['lr', *defaults])}"
            )
        own = checked_number("lr", given.get("lr", lr))
        if own != lr == 0:
            raise ty.ArgumentError(
                "a group's lr is kept in proportion to the optimiser's, so that one cannot start "
                "at 0: give the full rate here, and then set optimizer.lr"
            )
        settings = self._checked({key: given.get(key, value) for key, value in defaults.items()})
        holder = kept(given["params"])
        # `zeros_like` would give equal tensors one buffer, and the first step another program.
        state = {
            name: {slot: _fresh_state(x) for slot in self._slots(x, settings)}
            | ({UNROUNDED: _fresh_state(x)} if x.storage_dtype != working_dtype(x) else {})
            for name, x in named_tensors(holder).items()
        }
        return Group(holder, state, own / lr if lr else 1.0, settings) if state else None

    def _checked(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A group's settings as plain numbers, if they make sense."""
        raise NotImplementedError

    def _slots(self, parameter: ty.Tensor, settings: Mapping[str, Any]) -> tuple[str, ...]:
        """The names of the tensors that make up a parameter's state."""
        raise NotImplementedError

    @staticmethod
    def _update(lr: ty.Tensor, steps: ty.Tensor, settings: Mapping[str, Any]) -> Update:
        """This step's update for one group. `steps` already counts it."""
        raise NotImplementedError

    @property
    def lr(self) -> ty.Tensor:
        """A copy of the rate. Setting it writes into a tensor, so a compiled step is kept.

        A group with a rate of its own keeps the proportion that it started with.

        >>> from tarry import optim
        >>> optimizer = optim.SGD({"w": ty.ones(2)}, lr=0.5)
        >>> optimizer.lr *= 0.5
        >>> optimizer.lr.item()
        0.25
        """
        return self._lr.copy()

    @lr.setter
    def lr(self, value: float | ty.Tensor) -> None:
        if not isinstance(value, ty.Tensor) and not value >= 0:
            raise ty.ArgumentError(f"lr must be 0 or more, not {value}")
        self._lr[...] = value

    def step(self, grads: Any) -> None:
        """Update each parameter that has a gradient in `grads`, in place.

        >>> from tarry import optim
        >>> weights = {"w": ty.ones(2)}
        >>> optim.SGD(weights, lr=0.5).step({"w": ty.asarray([1.0, 2.0])})
        >>> weights["w"].tolist()
        [0.5, 0.0]
        """
        parameters = {name: x for group in self._groups for name, x in group.parameters().items()}
        gradients = _matched(grads, parameters)
        # Pending work may hold the old weights, which would then have to be copied. And if it
        # fails, that must be heard before they are overwritten. A trace skips this.
        ty.sync()
        for group in self._groups:
            entries = [
                (parameters[name], gradients[name], state) if name in gradients else None
                for name, state in group.state.items()
            ]
            rate = (self._lr, group.lr_scale)
            group.apply(self._update, *rate, group.steps, group.settings, entries)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot for `ty.save`: the rate, settings and state, and that of `ty.random`.

        >>> from tarry import optim
        >>> state = optim.AdamW({"w": ty.ones(2)}).state_dict()
        >>> sorted(state["groups"][0]["state"]["w"])
        ['first_moment', 'second_moment']
        """
        groups = [
            {
                "lr_scale": group.lr_scale,
                "settings": dict(group.settings),
                "names": list(group.state),
                "steps": group.steps.copy(),
                "state": {
                    name: {slot: ty.asarray(x, copy=True) for slot, x in slots.items()}
                    for name, slots in group.state.items()
                },
            }
            for group in self._groups
        ]
        return {
            "format": STATE_FORMAT,
            "version": STATE_VERSION,
            "algorithm": self._name,
            "lr": self._lr.copy(),
            "groups": groups,
            "random": ty.random.get_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, in place. Nothing changes unless all of it fits.

        It also sets the state of `ty.random`, unless the key "random" has been removed.

        >>> from tarry import optim
        >>> first, second = (optim.SGD({"w": ty.ones(2)}, lr=lr) for lr in (0.5, 1.0))
        >>> second.load_state_dict(first.state_dict())
        >>> second.lr.item()
        0.5
        """
        self._require_kind(state)
        try:
            writes = [_write(self._lr, state["lr"], "the learning rate")]
            settings = []
            for group, saved in zip(self._groups, state["groups"]):
                writes += self._writes(group, saved)
                scale = checked_number("lr_scale", saved["lr_scale"])
                settings.append((scale, self._checked(saved["settings"])))
            if "random" in state:
                ty.random.set_state(state["random"])
        except ty.TarryError:
            raise
        except (AttributeError, KeyError, TypeError) as error:
            raise ty.ModelError(f"this optimiser state is damaged: {error!r}") from None
        for target, value in writes:
            target[...] = value
        for group, (scale, values) in zip(self._groups, settings):
            group.lr_scale = scale
            group.settings.update(values)
        ty.eval(self)

    def _require_kind(self, state: Any) -> None:
        if not isinstance(state, Mapping) or state.get("format") != STATE_FORMAT:
            raise ty.ModelError("this is not the state of an optimiser, as state_dict gives it")
        if state.get("version") != STATE_VERSION:
            raise ty.ModelError(
                f"this optimiser state has version {state.get('version')!r}, and this Tarry reads "
                f"version {STATE_VERSION}: upgrade Tarry"
            )
        if state.get("algorithm") != self._name:
            raise ty.ModelError(f"this state is of {state.get('algorithm')}, not of {self._name}")
        groups = state.get("groups")
        if not isinstance(groups, (list, tuple)) or len(groups) != len(self._groups):
            raise ty.ModelError(
                f"the state does not have this optimiser's {len(self._groups)} groups"
            )

    def _writes(self, group: Group, saved: Mapping[str, Any]) -> list[tuple[ty.Tensor, ty.Tensor]]:
        places = {name: place for place, name in enumerate(saved["names"])}
        if differing := sorted(places.keys() ^ group.state.keys()):
            raise ty.ModelError(
                f"the state is for other parameters: only one side has {listing(differing)} in "
                "this group"
            )
        _, steps = _write(group.steps, saved["steps"], "the count of steps")
        writes = [(group.steps, steps[[places[name] for name in group.state]])]
        for name, slots in group.state.items():
            values = {slot: x for slot, x in saved["state"][name].items() if slot != UNROUNDED}
            if UNROUNDED in slots:  # The run may have stored its parameters in another dtype.
                blank = ty.zeros_like(slots[UNROUNDED])
                values[UNROUNDED] = saved["state"][name].get(UNROUNDED, blank)
            if values.keys() != slots.keys():
                raise ty.ModelError(
                    f"the state of {name!r} has {listing(values) or 'nothing'}, and this optimiser "
                    f"keeps {listing(slots) or 'nothing'}: make it with the same settings"
                )
            writes += [
                _write(x, values[slot], f"the state of {name!r}") for slot, x in slots.items()
            ]
        return writes

    def __repr__(self) -> str:
        count = sum(len(group.state) for group in self._groups)
        return f"<{type(self).__name__} of {count} parameters>"


def _matched(grads: Any, parameters: State) -> dict[str, ty.Tensor]:
    grads = kept(grads)
    gradients = {} if isinstance(grads, Module) else named_tensors(grads)
    for name, _ in () if isinstance(grads, Module) else leaves(grads):
        if name in parameters and name not in gradients:
            raise ty.DTypeError(f"the gradient of {name!r} must be a tensor of floats, or None")
    if not gradients:
        raise ty.DTypeError(
            f"step takes gradients, as ty.grad gives them, not this {type(grads).__name__}"
        )
    if unknown := [name for name in gradients if name not in parameters]:
        raise ty.ArgumentError(
            f"this optimiser has no parameter {listing(unknown)}: it has "
            f"{listing(parameters)}. Gradients are matched by name, so pass the module itself "
            "when you make it. What is frozen at that time is left out"
        )
    for name, gradient in gradients.items():
        x = parameters[name]
        if gradient.shape != x.shape:
            raise ty.ShapeError(
                f"the gradient of {name!r} has shape {gradient.shape}, not {x.shape}"
            )
        if gradient.device != x.device:
            raise ty.DeviceError(f"{name!r} is on {x.device}, its gradient on {gradient.device}")
        if _is_complex(gradient) and not _is_complex(x):
            raise ty.DTypeError(f"{name!r} is real, and its gradient is complex")
    return gradients


def _fresh_state(x: ty.Tensor) -> ty.Tensor:
    """Zeros that lie where the parameter does."""
    zeros, sharding = ty.full_like(x, 0.0, working_dtype(x)), x.sharding
    return zeros if sharding is None else ty.shard(zeros, sharding.mesh, sharding.spec)


def _is_group(value: Any) -> bool:
    return isinstance(value, Mapping) and "params" in value


def _is_complex(x: ty.Tensor) -> bool:
    return ty.isdtype(x.dtype, "complex floating")


def _require_distinct(groups: list[Group]) -> None:
    names: set[str] = set()
    owners: dict[int, str] = {}
    for group in groups:
        for name, x in group.parameters().items():
            if name in names:
                raise ty.ArgumentError(
                    f"{name!r} is in two groups: name each parameter as the whole model's "
                    "named_parameters() does, and put it in one"
                )
            if owners.setdefault(id(x), name) != name:
                raise ty.ArgumentError(
                    f"{owners[id(x)]!r} and {name!r} are one tensor: give it once, or tie it "
                    "within a module"
                )
            names.add(name)


def _write(target: ty.Tensor, given: Any, subject: str) -> tuple[ty.Tensor, ty.Tensor]:
    value = ty.asarray(given, target.dtype, device=target.device)
    if value.shape != target.shape:
        raise ty.ModelError(f"{subject} has shape {value.shape}, and should have {target.shape}")
    return target, value
