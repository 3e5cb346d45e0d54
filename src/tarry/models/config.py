"""A model's JSON settings, read with checks that name the file and the option."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import tarry as ty
from tarry.models.files import read_text

# Far beyond any real model, but small enough that a damaged file is refused at once.
MAX_SIZE = 1 << 24
MAX_LAYERS = 1024


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ty.FileError(f"{path} is not valid JSON: {error}") from None


class Config:
    """One JSON object. An option that is null counts as absent."""

    def __init__(self, values: object, origin: str) -> None:
        if not isinstance(values, Mapping):
            raise ty.ModelError(f"{origin} should be a JSON object")
        self._values = {key: value for key, value in values.items() if value is not None}
        self.origin = origin

    @staticmethod
    def read(path: Path | None) -> Config:
        """The settings in a file, or none if there is no file."""
        return Config(read_json(path) if path else {}, str(path))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def section(self, key: str) -> Config:
        return Config(self.get(key, {}), f"{key} in {self.origin}")

    def size(self, key: str, default: int | None = None, limit: int = MAX_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 1 <= value <= limit:
            raise self.invalid(key, f"an integer from 1 to {limit}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def token_ids(self, key: str) -> tuple[int, ...]:
        """An option that holds one id, a list of them, or none."""
        value = self.get(key, [])
        ids = tuple(value) if isinstance(value, list) else (value,)
        if any(type(token) is not int for token in ids):
            raise self.invalid(key, "a token id or a list of them")
        return ids

    def choice(self, key: str, implemented: Collection[str], default: str | None = None) -> str:
        value = self.text(key, default)
        if value not in implemented:
            raise self.unimplemented(key, f"it has {', '.join(implemented)}")
        return value

    def assume(self, **implemented: object) -> None:
        """Refuse each of these options unless it is absent or has the one value implemented."""
        for key, value in implemented.items():
            if self.get(key, value) != value:
                raise self.unimplemented(key, f"it has only {json.dumps(value)}")

    def quotient(self, key: str, total: int, parts_key: str, parts: int) -> int:
        """`total / parts`, for two options of which one must divide the other."""
        if total % parts:
            raise ty.ModelError(
                f"{key} ({total}) is not a multiple of {parts_key} ({parts}) in {self.origin}"
            )
        return total // parts

    def invalid(self, key: str, expected: str) -> ty.ModelError:
        found = self._show(key) if key in self else "missing"
        return ty.ModelError(f"{key} should be {expected}, but is {found} in {self.origin}")

    def unimplemented(self, key: str, instead: str) -> ty.ModelError:
        return ty.ModelError(
            f"Tarry does not implement {key} = {self._show(key)} ({instead}), "
            f"which is set in {self.origin}"
        )

    def _show(self, key: str) -> str:
        text = json.dumps(self.get(key))
        return text if len(text) <= 80 else f"{text[:77]}..."
