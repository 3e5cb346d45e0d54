"""The update rules. They and their defaults are PyTorch's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tarry as ty
from tarry.optim.optimizer import Optimizer, State, Update, checked_number


class SGD(Optimizer):
    """Gradient descent, with momentum. Weight decay is added to the gradient.

    >>> from tarry import optim
    >>> weights = {"w": ty.zeros(1)}
    >>> optimizer = optim.SGD(weights, lr=1.0, momentum=0.5)
    >>> for _ in range(2):
    ...     optimizer.step({"w": ty.ones(1)})
    >>> weights["w"].tolist()
    [-2.5]
    """

    _name = "SGD"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        defaults = {"momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, lr, defaults)

    def _checked(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        found = {key: checked_number(key, settings[key]) for key in ("momentum", "weight_decay")}
        if settings["nesterov"] and not found["momentum"]:
            raise ty.ArgumentError("nesterov=True needs a momentum above 0")
        return {**found, "nesterov": bool(settings["nesterov"])}

    def _slots(self, parameter: ty.Tensor, settings: Mapping[str, Any]) -> tuple[str, ...]:
        return ("velocity",) if settings["momentum"] else ()

    @staticmethod
    def _update(lr: ty.Tensor, steps: ty.Tensor, settings: Mapping[str, Any]) -> Update:
        momentum, decay = settings["momentum"], settings["weight_decay"]

        def update(_: int, x: ty.Tensor, g: ty.Tensor, state: State) -> ty.Tensor:
            g = g + x * decay if decay else g
            if "velocity" in state:
                velocity = state["velocity"]
                velocity[...] = velocity * momentum + g
                g = g + velocity * momentum if settings["nesterov"] else velocity
            return x - g * lr.astype(x.dtype)

        return update


class AdamW(Optimizer):
    """Adam, with weight decay that is applied to the parameters and not to the gradient.

    >>> from tarry import optim
    >>> weights = {"w": ty.zeros(2)}
    >>> optim.AdamW(weights, lr=0.5).step({"w": ty.asarray([100.0, -3.0])})
    >>> ty.round(weights["w"] * 100).tolist()
    [-50.0, 50.0]
    """

    _name = "AdamW"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, {"betas": betas, "eps": eps, "weight_decay": weight_decay})

    def _checked(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        betas = settings["betas"]
        if not isinstance(betas, (tuple, list)) or len(betas) != 2:
            raise ty.ArgumentError(f"betas is a pair of numbers, not {betas!r}")
        return {
            "betas": tuple([checked_number("each of betas", beta, below=1) for beta in betas]),
            **{key: checked_number(key, settings[key]) for key in ("eps", "weight_decay")},
        }

    def _slots(self, parameter: ty.Tensor, settings: Mapping[str, Any]) -> tuple[str, ...]:
        if not ty.isdtype(parameter.dtype, "real floating"):
            raise ty.DTypeError(
                f"AdamW takes real parameters, not {parameter.dtype}: keep the two parts apart"
            )
        return ("first_moment", "second_moment")

    @staticmethod
    def _update(lr: ty.Tensor, steps: ty.Tensor, settings: Mapping[str, Any]) -> Update:
        (first_beta, second_beta), eps = settings["betas"], settings["eps"]
        count = steps.astype(ty.float64)
        # The corrections of both moments' bias are folded into two numbers for each parameter.
        root = ty.sqrt(1 - second_beta**count)
        sizes, floors = lr * root / (1 - first_beta**count), root * eps
        kept = 1 - lr * settings["weight_decay"]

        def update(k: int, x: ty.Tensor, g: ty.Tensor, state: State) -> ty.Tensor:
            first, second = state["first_moment"], state["second_moment"]
            first[...] = first * first_beta + g * (1 - first_beta)
            second[...] = second * second_beta + g * g * (1 - second_beta)
            size, floor, share = (each.astype(x.dtype) for each in (sizes[k], floors[k], kept))
            moved: ty.Tensor = x * share - first * size / (ty.sqrt(second) + floor)
            return moved

        return update
