"""Two small models and their AdamW step, in each library as its users would write it for speed.

A library is imported only in its own worker. All start from the same weights, by PyTorch's names.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.memory import Peak
from benchmarks.workers import median_call

Weights = dict[str, np.ndarray]
Batch = tuple[np.ndarray, np.ndarray]
RATE, BETAS, EPSILON, DECAY = 1e-3, (0.9, 0.999), 1e-8, 1e-2


def _linear(draws: np.random.Generator, name: str, inputs: int, outputs: int) -> Weights:
    shapes = {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}
    bound = inputs**-0.5
    return {key: draws.uniform(-bound, bound, x).astype(np.float32) for key, x in shapes.items()}


def _norm(name: str, width: int) -> Weights:
    ones = np.ones(width, np.float32)
    return {f"{name}.weight": ones, f"{name}.bias": ones * 0}


class Mlp(NamedTuple):
    """Linear layers with ReLU between them."""

    widths: tuple[int, ...] = (784, 512, 512, 10)
    batch_size: int = 128

    def weights(self) -> Weights:
        draws, found = np.random.default_rng(0), {}
        for k, pair in enumerate(zip(self.widths, self.widths[1:])):
            found |= _linear(draws, str(2 * k), *pair)
        return found

    def batch(self, number: int) -> Batch:
        draws = np.random.default_rng(number + 1)
        inputs = draws.standard_normal((self.batch_size, self.widths[0]), np.float32)
        return inputs, draws.integers(0, self.widths[-1], self.batch_size)

    def module(self, nn: Any, *_: Any) -> Any:
        layers = [nn.Linear(*pair) for pair in zip(self.widths, self.widths[1:])]
        return nn.Sequential(*[each for layer in layers for each in (layer, nn.ReLU())][:-1])


class Transformer(NamedTuple):
    """A causal language model on bytes, with pre-norm blocks and GELU."""

    layers: int = 4
    width: int = 128
    heads: int = 4
    length: int = 128
    batch_size: int = 16
    vocabulary: int = 256

    def weights(self) -> Weights:
        draws, width = np.random.default_rng(0), self.width
        found = {
            f"{name}.weight": draws.standard_normal((rows, width), np.float32)
            for name, rows in (("tokens", self.vocabulary), ("positions", self.length))
        }
        for k in range(self.layers):
            found |= _norm(f"blocks.{k}.first_norm", width) | _norm(
                f"blocks.{k}.second_norm", width
            )
            for name, inputs, outputs in (
                ("qkv", 1, 3),
                ("out", 1, 1),
                ("up", 1, 4),
                ("down", 4, 1),
            ):
                found |= _linear(draws, f"blocks.{k}.{name}", inputs * width, outputs * width)
        return found | _norm("norm", width) | _linear(draws, "head", width, self.vocabulary)

    def batch(self, number: int) -> Batch:
        # Each token is near the one before, so that there is something to learn.
        moves = np.random.default_rng(number + 1).integers(0, 4, (self.batch_size, self.length + 1))
        ids = np.cumsum(moves, axis=1) % self.vocabulary
        return ids[:, :-1].copy(), ids[:, 1:].copy()

    def module(self, nn: Any, attend: Callable[[Any], Any]) -> Any:
        """`nn` is PyTorch's or Tarry's. `attend` takes (batch, length, 3, heads, head width)."""
        shape, width = self, self.width

        class Block(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.first_norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
                self.out, self.second_norm = nn.Linear(width, width), nn.LayerNorm(width)
                self.up, self.gelu = nn.Linear(width, 4 * width), nn.GELU()
                self.down = nn.Linear(4 * width, width)

            def forward(self, x: Any) -> Any:
                qkv = self.qkv(self.first_norm(x))
                mixed = attend(qkv.reshape(*x.shape[:2], 3, shape.heads, width // shape.heads))
                x = x + self.out(mixed.reshape(x.shape))
                return x + self.down(self.gelu(self.up(self.second_norm(x))))

        class Model(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.tokens = nn.Embedding(shape.vocabulary, width)
                self.positions = nn.Embedding(shape.length, width)
                self.blocks = nn.Sequential(*(Block() for _ in range(shape.layers)))
                self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, shape.vocabulary)

            def forward(self, ids: Any) -> Any:
                return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions.weight)))

        return Model()


Task = Mlp | Transformer


class Trainer(ABC):
    @abstractmethod
    def __init__(self, task: Task) -> None: ...

    @abstractmethod
    def place(self, array: np.ndarray) -> Any:
        """A finished copy in the library's own memory."""

    @abstractmethod
    def step(self, inputs: Any, labels: Any) -> float:
        """The loss before the update. It returns only when the update is done."""


class TarryLazy(Trainer):
    def __init__(self, task: Task) -> None:
        import tarry as ty
        from tarry import nn, optim

        def attend(qkv: Any) -> Any:
            query, key, value = ty.unstack(ty.permute_dims(qkv, (2, 0, 3, 1, 4)))
            mixed = nn.scaled_dot_product_attention(query, key, value, causal=True)
            return ty.permute_dims(mixed, (0, 2, 1, 3))

        def loss_of(model: Any, inputs: Any, labels: Any) -> Any:
            return nn.cross_entropy(model(inputs), labels, axis=-1)

        def update(inputs: Any, labels: Any) -> Any:
            loss, gradients = ty.value_and_grad(loss_of)(model, inputs, labels)
            optimizer.step(gradients)
            return loss

        model = task.module(nn, attend)
        model.load_state_dict(task.weights())
        optimizer = optim.AdamW(model, RATE, BETAS, EPSILON, DECAY)
        self.ty, self.update = ty, update

    def place(self, array: np.ndarray) -> Any:
        return self.ty.asarray(array).eval()

    def step(self, inputs: Any, labels: Any) -> float:
        return self.update(inputs, labels).item()


class TarryCompiled(TarryLazy):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.update = self.ty.compile(self.update)


class TorchEager(Trainer):
    def __init__(self, task: Task) -> None:
        import torch
        from torch.nn import functional

        def attend(qkv: Any) -> Any:
            query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            return mixed.transpose(1, 2)

        def loss_of(inputs: Any, labels: Any) -> Any:
            return functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())

        model = task.module(torch.nn, attend)
        model.load_state_dict({name: torch.from_numpy(x) for name, x in task.weights().items()})
        self.torch, self.loss_of = torch, loss_of
        self.optimizer = torch.optim.AdamW(
            model.parameters(), RATE, BETAS, EPSILON, DECAY, fused=True
        )

    def place(self, array: np.ndarray) -> Any:
        return self.torch.from_numpy(array).clone()

    def step(self, inputs: Any, labels: Any) -> float:
        loss = self.loss_of(inputs, labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


class TorchCompiled(TorchEager):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        # A graph break would quietly time eager PyTorch under this name.
        self.loss_of = self.torch.compile(self.loss_of, fullgraph=True, dynamic=False)


def _jax_logits(jax: Any, task: Task, weights: dict[str, Any], x: Any) -> Any:
    def linear(name: str, x: Any) -> Any:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: Any) -> Any:
        scaled = jax.nn.standardize(x, epsilon=1e-5)
        return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    if isinstance(task, Mlp):
        for k in range(len(task.widths) - 1):
            x = linear(str(2 * k), jax.nn.relu(x) if k else x)
        return x
    x = weights["tokens.weight"][x] + weights["positions.weight"]
    for block in (f"blocks.{k}" for k in range(task.layers)):
        qkv = linear(f"{block}.qkv", norm(f"{block}.first_norm", x))
        parts = jax.numpy.unstack(qkv.reshape(*x.shape[:2], 3, task.heads, -1), axis=2)
        mixed = jax.nn.dot_product_attention(*parts, is_causal=True)
        x = x + linear(f"{block}.out", mixed.reshape(x.shape))
        hidden = linear(f"{block}.up", norm(f"{block}.second_norm", x))
        x = x + linear(f"{block}.down", jax.nn.gelu(hidden, approximate=False))
    return linear("head", norm("norm", x))


class JaxJit(Trainer):
    def __init__(self, task: Task) -> None:
        import jax
        import jax.numpy as jnp

        def loss_of(weights: Any, inputs: Any, labels: Any) -> Any:
            logs = jax.nn.log_softmax(_jax_logits(jax, task, weights, inputs))
            return -jnp.take_along_axis(logs, labels[..., None], axis=-1).mean()

        def update(state: Any, inputs: Any, labels: Any) -> Any:
            weights, first, second, count = state
            loss, gradients = jax.value_and_grad(loss_of)(weights, inputs, labels)
            (a, b), count = BETAS, count + 1
            first = jax.tree.map(lambda m, g: a * m + (1 - a) * g, first, gradients)
            second = jax.tree.map(lambda v, g: b * v + (1 - b) * g * g, second, gradients)
            root = jnp.sqrt(1 - b**count)
            size, floor = RATE * root / (1 - a**count), EPSILON * root

            def moved(w: Any, m: Any, v: Any) -> Any:
                return w * (1 - RATE * DECAY) - size * m / (jnp.sqrt(v) + floor)

            return (jax.tree.map(moved, weights, first, second), first, second, count), loss

        # A matrix is (inputs, outputs), as in Flax.
        weights = {
            name: jnp.array(x if name.startswith(("tokens", "positions")) else x.T)
            for name, x in task.weights().items()
        }
        moments = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
        self.jax, self.state = jax, (weights, *moments, jnp.zeros((), jnp.float32))
        self.update = jax.jit(update, donate_argnums=0)

    def place(self, array: np.ndarray) -> Any:
        return self.jax.numpy.array(array).block_until_ready()

    def step(self, inputs: Any, labels: Any) -> float:
        # One execution makes all the results, so the loss is not ready before the weights are.
        self.state, loss = self.update(self.state, inputs, labels)
        return float(loss)


COMPILED, LAZY, EAGER = "ty.compile", "ty.lazy", "torch"
PEERS = {EAGER: TorchEager, "torch.compile": TorchCompiled, "jax.jit": JaxJit}
LIBRARIES = {COMPILED: TarryCompiled, LAZY: TarryLazy} | PEERS


class Runner:
    """One library on one task, in a worker. The methods are called in order."""

    def __init__(self, library: type[Trainer], task: Task, batches: int) -> None:
        # A tiny model loads the library and its compiler, which are then not counted.
        tiny = Mlp((3, 2), 2)
        trainer = library(tiny)
        trainer.step(*map(trainer.place, tiny.batch(0)))
        self._batches = [list(map(trainer.place, task.batch(k))) for k in range(batches)]
        self._peak, self._trainer, self._turn = Peak(), library(task), 0

    def _step(self) -> float:
        self._turn += 1
        return self._trainer.step(*self._batches[(self._turn - 1) % len(self._batches)])

    def first_steps(self) -> dict[str, Any]:
        """One step on each batch."""
        start = time.perf_counter()
        losses = [self._step()]
        first = {"first_call": time.perf_counter() - start, "first_peak_bytes": self._peak.growth()}
        Peak()  # It forgets the highest point so far. The growth is still from before the model.
        losses += [self._step() for _ in self._batches[1:]]
        return first | {"losses": losses, "peak_bytes": self._peak.growth()}

    def round(self, duration: float) -> float:
        return median_call(self._step, (), duration)
