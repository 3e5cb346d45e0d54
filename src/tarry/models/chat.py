"""Chat templates: the Jinja programs that lay out a conversation as a model saw it in training."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

import tarry as ty
from tarry.models.config import Config
from tarry.models.files import ModelFiles, models_extra, read_text

if TYPE_CHECKING:
    from jinja2 import Environment


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]
    model_name: str

    @staticmethod
    def find(files: ModelFiles) -> ChatTemplate | None:
        """The model's template, if it has one."""
        settings = Config.read(files.find("tokenizer_config.json"))
        path = files.find("chat_template.jinja")
        source = read_text(path) if path else _default_template(settings)
        if not source:
            return None
        tokens = _special_tokens(settings)
        # Tokenizers saved before `added_tokens_decoder` existed keep these in a second file.
        if "added_tokens_decoder" not in settings:
            tokens |= _special_tokens(Config.read(files.find("special_tokens_map.json")))
        return ChatTemplate(source, tokens, files.name)

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The conversation, ending where the assistant's reply begins."""
        sandbox = _sandbox()
        try:
            return sandbox.from_string(self.source).render(
                self.special_tokens,
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=True,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ty.ModelError(f"the chat template of {self.model_name} failed: {error}") from None


def _default_template(settings: Config) -> str:
    named = settings.get("chat_template")
    if not isinstance(named, list):
        return settings.text("chat_template", "")
    for entry in named:
        template = Config(entry, f"chat_template in {settings.origin}")
        if template.text("name") == "default":
            return template.text("template")
    raise settings.invalid("chat_template", 'a list with a template named "default"')


def _special_tokens(settings: Config) -> dict[str, str]:
    tokens = {}
    for key in settings:
        value = settings.get(key)
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            tokens[key] = text
    return tokens


def _sandbox() -> Environment:
    """The dialect that transformers defines. A template comes with a download, so is untrusted."""
    with models_extra():
        from jinja2 import TemplateError, ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """`{% generation %}` marks the assistant's words for training. It renders as its body."""

        tags = {"generation"}  # noqa: RUF012 (declared by the base class)

        def parse(self, parser: parser.Parser) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's filter of this name, it leaves HTML's characters and the keys' order alone."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
