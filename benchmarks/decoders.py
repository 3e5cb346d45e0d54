"""How each library continues a prompt. A library is imported only in its own worker."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import assets, gguf_files, memory, report

# The prompt, the first step and the step that generalises its sizes may each compile.
SETTLING_TOKENS = 4


@dataclass
class Generation:
    tokens: list[int]
    tokens_per_second: float
    late_kernels: int | None
    """Kernels compiled after the settling tokens, if the library counts them."""


class Decoder(ABC):
    """One model in one library, built from its source, its context's length and its settings."""

    @staticmethod
    def source(model: str, *settings: object) -> Path | None:
        """What the library loads the model from, or None if it has no such form of it."""
        return assets.checkpoint(model)

    @abstractmethod
    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        """The likeliest tokens from an empty cache, without stopping at the end of a text."""

    @abstractmethod
    def weight_bytes(self) -> int: ...

    def kernels_compiled(self) -> int | None:
        return None

    def decode(self, prompt: list[int], count: int) -> Generation:
        tokens, times, settled = [], [], None
        for token in self.generate(prompt, count):
            tokens.append(int(token))
            times.append(time.perf_counter())
            if len(tokens) == SETTLING_TOKENS:
                settled = self.kernels_compiled()
        if len(tokens) < count:
            raise ValueError(f"the text ended after {len(tokens)} of {count} tokens")
        late = None if settled is None else self.kernels_compiled() - settled
        return Generation(tokens, (count - 1) / (times[-1] - times[0]), late)

    def read(self, prompt: list[int]) -> Generation:
        """The rate at which a prompt is read, up to the token that follows it."""
        start = time.perf_counter()
        [token] = self.generate(prompt, 1)
        return Generation([int(token)], len(prompt) / (time.perf_counter() - start), None)

    def footprint(self) -> tuple[int, int | None]:
        """The bytes of the weights, and the most that the whole process has ever held."""
        return self.weight_bytes(), memory.highest()


class Tarry(Decoder):
    @staticmethod
    def source(model: str, quantize: str | None, activations: bool) -> Path | None:
        # No peer runs a quantised GPT-2 here.
        return None if quantize and model == assets.GPT2 else assets.checkpoint(model)

    def __init__(self, source: Path, context: int, quantize: str | None, activations: bool) -> None:
        import tarry
        import tarry.models

        self.metrics = tarry.metrics
        self.model = tarry.models.load(source, quantize=quantize, quantize_activations=activations)
        self.model.eos_token_ids = ()

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        return self.model.generate(prompt, max_tokens=count)

    def weight_bytes(self) -> int:
        return sum(x.size * x.storage_dtype.bits // 8 for _, x in self.model.named_parameters())

    def kernels_compiled(self) -> int:
        return self.metrics().kernels_compiled


class Transformers(Decoder):
    @staticmethod
    def source(model: str, dtype: str) -> Path | None:
        # GPT-2's own dtype is float32.
        return None if (model, dtype) == (assets.GPT2, "auto") else assets.checkpoint(model)

    def __init__(self, source: Path, context: int, dtype: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_grad_enabled(False)
        self.torch = torch
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, use_safetensors=True)

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        # The bare loop, which spares transformers the bookkeeping of its own `generate`.
        ids, cache = self.torch.tensor([prompt]), None
        with self.torch.inference_mode():
            for _ in range(count):
                output = self.model(ids, cache=cache, use_cache=True, logits_to_keep=1)
                ids, cache = output.logits.argmax(-1), output.cache
                yield ids.item()

    def weight_bytes(self) -> int:
        return sum(x.nbytes for x in self.model.parameters())

    def regrets(self, prompt: list[int], tokens: list[int]) -> np.ndarray:
        """How far each token's logit lies below the highest one, given the text before it."""
        ids = self.torch.tensor([prompt + tokens[:-1]])
        logits = self.model(ids, logits_to_keep=len(tokens)).logits[0].numpy()
        return logits.max(axis=1) - logits[np.arange(len(tokens)), tokens]


class LlamaCpp(Decoder):
    @staticmethod
    def source(model: str, format: str, flash_attention: bool) -> Path | None:
        return gguf_files.find(assets.checkpoint(model), format) if model == assets.SMOLLM else None

    def __init__(self, source: Path, context: int, format: str, flash_attention: bool) -> None:
        import llama_cpp

        # A build for any x86-64, such as a distribution ships, is several times slower.
        built_for = llama_cpp.llama_print_system_info().decode()
        for feature in {"avx2", "avx512f"}.intersection(report.machine()["features"]):
            if f"{feature.removesuffix('f').upper()} = 1" not in built_for:
                raise RuntimeError(f"llama.cpp was built without {feature}: {built_for}")
        self.llama_cpp = llama_cpp
        self.model = llama_cpp.Llama(
            str(source),
            n_ctx=context,
            n_threads=report.cores(),  # Its default is half of them.
            n_threads_batch=report.cores(),
            flash_attn=flash_attention,
            no_perf=True,
            verbose=False,
        )

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        # The bare loop again: its own `generate` runs a chain of samplers, and reuses a prompt.
        self.model.reset()
        unread, shape = prompt, (self.model.n_vocab(),)
        for _ in range(count):
            self.model.eval(unread)
            logits = self.llama_cpp.llama_get_logits_ith(self.model.ctx, -1)
            unread = [int(np.ctypeslib.as_array(logits, shape).argmax())]
            yield unread[0]

    def weight_bytes(self) -> int:
        return self.llama_cpp.llama_model_size(self.model.model)


class Entry(NamedTuple):
    library: type[Decoder]
    bits: int
    """The width of its weights. 16 stands for any that are not quantised."""
    settings: tuple[object, ...]


ORACLE = "transformers"
OURS = {
    "tarry": Entry(Tarry, 16, (None, False)),
    "tarry.int8": Entry(Tarry, 8, ("int8", False)),
    "tarry.int8.a8": Entry(Tarry, 8, ("int8", True)),
    "tarry.float8": Entry(Tarry, 8, ("float8", False)),
    "tarry.int4": Entry(Tarry, 4, ("int4", False)),
    "tarry.int4.a8": Entry(Tarry, 4, ("int4", True)),
}
LIBRARIES = {
    **OURS,
    **{
        f"llama.{format}{suffix}": Entry(LlamaCpp, bits, (format, bool(suffix)))
        for format, bits in zip(gguf_files.FORMATS, (16, 8, 4))
        for suffix in ("", ".flash")
    },
    ORACLE: Entry(Transformers, 16, ("float32",)),
    "transformers.auto": Entry(Transformers, 16, ("auto",)),
}
