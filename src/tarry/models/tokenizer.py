"""Text to token ids and back, as the model's tokenizer.json says."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import tarry as ty
from tarry.models.files import ModelFiles, models_extra, read_text

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        with models_extra():
            import tokenizers

        path = files.require("tokenizer.json")
        definition = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing more specific.
            raise ty.FileError(f"{path} is not a tokenizer: {error}") from None
        # The file keeps whichever padding and truncation were last used before it was saved.
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        _require_unicode(text)
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_at_most(self, text: str, limit: int) -> tuple[list[int], bool]:
        """Up to `limit` ids, the special ones among them, and whether the text was cut to fit."""
        _require_unicode(text)
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        room = max(0, limit - self._tokenizer.num_special_tokens_to_add(is_pair=False))
        was_cut = len(encoding) > room
        encoding.truncate(room)
        return list(self._tokenizer.post_process(encoding).ids), was_cut

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` as they arrive, in whole characters. It continues the ids `after`.

        A token cannot be decoded alone: it may hold part of a character, and whether it begins
        with a space can depend on there being a token before it.
        """
        shown, pending = list(after), []
        for token in ids:
            pending.append(token)
            text = self._continuation(shown, pending)
            if text and not text.endswith(REPLACEMENT):
                yield text
                shown, pending = pending, []
        if text := self._continuation(shown, pending):
            yield text

    def _continuation(self, shown: list[int], pending: list[int]) -> str:
        before, whole = self.decode(shown), self.decode(shown + pending)
        # One stray byte makes some decoders disown the whole run of bytes before it.
        return whole[len(before) :] if whole.startswith(before) else self.decode(pending)


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ty.ArgumentError(
            f"the text is not valid UTF-8 at character {error.start + 1}"
        ) from None
