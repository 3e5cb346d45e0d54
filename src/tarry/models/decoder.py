"""What language models share: logits, the key-value cache, and generating from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tarry as ty
from tarry.models.inputs import Tokens
from tarry.models.parts import Pretrained
from tarry.models.sampling import Sampler, is_count

# Tokens of a prompt read at once: enough rows to keep a matmul busy, while activations stay small
# and little work is spent on scores that the causal mask hides.
PROMPT_CHUNK = 256
# In place of the likeliest token, if its logit is a NaN or an infinity.
_NOT_FINITE = -1


class LayerCache(NamedTuple):
    """One layer's keys and values so far, each of shape `(1, heads, capacity, head_size)`."""

    keys: ty.Tensor
    values: ty.Tensor

    def extend(
        self, position: int, key: ty.Tensor, value: ty.Tensor
    ) -> tuple[ty.Tensor, ty.Tensor]:
        """Write new rows in place from `position` on, and return all rows up to their end."""
        end = position + key.shape[-2]
        self.keys[..., position:end, :] = key
        self.values[..., position:end, :] = value
        return self.keys[..., :end, :], self.values[..., :end, :]


class Decoder(Pretrained):
    """A model that predicts each next token. An architecture supplies the two methods below."""

    layer_count: int
    key_value_heads: int
    head_size: int
    eos_token_ids: tuple[int, ...] = ()

    def hidden_states(
        self,
        ids: ty.Tensor,
        position: int,
        caches: Sequence[LayerCache | None],
        last_only: bool = False,
    ) -> ty.Tensor:
        """The last layer's output for ids of shape `(batch, length)` that start at `position`.

        With `last_only` it is that of the last token alone, and of the others the last layer
        computes only keys and values.
        """
        raise NotImplementedError

    def logits(self, hidden: ty.Tensor) -> ty.Tensor:
        raise NotImplementedError

    def forward(self, input_ids: Any) -> ty.Tensor:
        """Logits of shape `(batch, length, vocab_size)`, without the batch if the ids have none."""
        tokens = Tokens.of(input_ids, self)
        return tokens.as_given(_all_logits(self, tokens.ids))

    def generate(
        self,
        ids: Any,
        max_tokens: int = 32,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Up to `max_tokens` ids that continue one prompt, each as soon as it is known.

        It ends after yielding one of `eos_token_ids`. At temperature 0 each token is the likeliest.
        Above, it is drawn: from the `top_k` likeliest, and of those from the fewest that hold
        `top_p` of the probability. `seed` makes the draws repeatable. The temperature defaults to
        1 if `top_k` or `top_p` is given, and otherwise to 0. Arguments are checked at once.
        """
        prompt = Tokens.of(ids, self).ids.numpy()
        if len(prompt) != 1:
            raise ty.ShapeError(f"generate continues one prompt, not a batch of {len(prompt)}")
        if not is_count(max_tokens):
            raise ty.ArgumentError(f"max_tokens must be an integer, at least 0, not {max_tokens!r}")
        if prompt.size + max_tokens > self.context_length:
            raise ty.ArgumentError(
                f"the prompt's {prompt.size} tokens and {max_tokens} new ones do not fit in the "
                f"model's context of {self.context_length}: there is room for "
                f"{self.context_length - prompt.size} new ones"
            )
        return self._continue(prompt, int(max_tokens), Sampler.of(temperature, top_k, top_p, seed))

    def _continue(
        self, prompt: NDArray[np.int64], max_tokens: int, sampler: Sampler | None
    ) -> Iterator[int]:
        if max_tokens == 0:
            return
        cache = self._empty_cache(prompt.size + max_tokens)
        for position in range(0, prompt.size, PROMPT_CHUNK):
            chunk = prompt[:, position : position + PROMPT_CHUNK]
            if chunk.size == 1:
                likeliest, logits = _read_token(self, int(chunk[0, 0]), position, cache)
            else:
                ids = ty.asarray(chunk, device=self.token_table.device)
                likeliest, logits = _read_prompt(self, ids, position, cache)
        last = prompt.size + max_tokens - 1
        for position in range(prompt.size, last + 1):
            token = int(likeliest)
            if token == _NOT_FINITE:
                # Like argmax, this picks a NaN if there is one.
                highest = logits.numpy().max()
                raise ty.ModelError(f"the model's logits hold {highest}: check its weights")
            if sampler is not None:
                token = sampler.draw(logits.numpy())
            yield token
            if token in self.eos_token_ids or position == last:
                return
            likeliest, logits = _read_token(self, token, position, cache)

    def _empty_cache(self, capacity: int) -> ty.Tensor:
        """Every layer's keys and values in one tensor: each argument of a step costs it time."""
        shape = (self.layer_count, 2, 1, self.key_value_heads, capacity, self.head_size)
        return ty.zeros(shape, dtype=self.token_table.dtype, device=self.token_table.device)


@ty.compile
def _all_logits(model: Decoder, ids: ty.Tensor) -> ty.Tensor:
    return model.logits(model.hidden_states(ids, 0, [None] * model.layer_count))


def _read(
    model: Decoder, ids: ty.Tensor, position: int, cache: ty.Tensor
) -> tuple[ty.Tensor, ty.Tensor]:
    """Add `ids` to the cache. Returns the likeliest next token, and the logits it came from."""
    caches = [LayerCache(*cache[layer]) for layer in range(model.layer_count)]
    logits = model.logits(model.hidden_states(ids, position, caches, last_only=True)[:, 0])[0]
    return ty.where(ty.isfinite(ty.max(logits)), ty.argmax(logits), _NOT_FINITE), logits


_read_prompt = ty.compile(_read)


@ty.compile
def _read_token(
    model: Decoder, token: int, position: int, cache: ty.Tensor
) -> tuple[ty.Tensor, ty.Tensor]:
    """Its count of one stays static, and gets matrix-vector kernels. A number is quick to pass."""
    ids = ty.full((1, 1), token, dtype=ty.int64, device=cache.device)
    return _read(model, ids, position, cache)
