"""Where a model's files are: in a folder, or on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import tarry as ty

# All but the weights, so that a model that cannot run is refused before the long download.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
]


class ModelFiles:
    """The files of one model, by their names inside its folder."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder

    def find(self, filename: str) -> Path | None:
        """The file, if it is on this machine."""
        # Indexes and module lists name other files, and are as untrusted as the rest of a model.
        for written in PurePosixPath(filename), PureWindowsPath(filename):
            if written.anchor or ".." in written.parts:
                raise ty.FileError(f"{self.name} refers to {filename!r}, outside its own folder")
        path = self.folder / filename
        return path if os.path.isfile(path) else None  # `is_file` raises if the name is too long.

    def fetch(self, filename: str) -> Path | None:
        """The file, if the model has one, even when that takes a download."""
        return self.find(filename)

    def require(self, filename: str, role: str = "") -> Path:
        path = self.fetch(filename)
        if path is None:
            raise ty.FileError(f"{self.name} has no {filename}{role}")
        return path


class HubFiles(ModelFiles):
    """One commit of a model on the Hub. What is in the Hub's cache is used without the network."""

    def __init__(self, name: str) -> None:
        cached = _cached_snapshot(name)
        self._has_asked = cached is None
        super().__init__(name, cached or _snapshot(name))

    def find(self, filename: str) -> Path | None:
        path = super().find(filename)
        if path is None and filename in SMALL_FILES and not self._has_asked:
            # Only the client can tell a file that the model lacks from one not yet downloaded.
            self._has_asked, self.folder = True, _snapshot(self.name, self.folder.name)
            return super().find(filename)
        return path

    def fetch(self, filename: str) -> Path | None:
        if path := self.find(filename):
            return path
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        commit = self.folder.name
        with _hub_errors(self.name):
            if filename in SMALL_FILES:
                # Another program may have cached only part of the model. The Hub's client keeps
                # the commit's list of files, so a file that does not exist is asked for only once.
                _download_small_files(self.name, commit)
                return self.find(filename)
            try:
                return Path(hf_hub_download(self.name, filename, revision=commit))
            except LocalEntryNotFoundError:
                raise  # The Hub did not answer, which is not the same as having no such file.
            except EntryNotFoundError:
                return None


def _cached_snapshot(name: str) -> Path | None:
    """The model's folder in the Hub's cache, found by the cache's documented layout.

    Importing the client takes longer than loading a small model and running it.
    """
    with models_extra():
        from huggingface_hub import constants

    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) or "--" in name:
        return None
    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").expanduser()
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text()
    except (OSError, UnicodeDecodeError):
        return None
    return folder if os.path.isfile(folder / "config.json") else None


def _snapshot(name: str, commit: str | None = None) -> Path:
    """The model's folder, with all its small files."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    with _hub_errors(name):
        try:
            folder = snapshot_download(
                name, revision=commit, allow_patterns=SMALL_FILES, local_files_only=True
            )
        except LocalEntryNotFoundError:
            folder = _download_small_files(name, commit)
    return Path(folder)


def _download_small_files(name: str, commit: str | None) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        """This is the one bar that the client would also draw into a log file."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    bar = None if sys.stderr.isatty() else Hidden
    return snapshot_download(name, revision=commit, allow_patterns=SMALL_FILES, tqdm_class=bar)


def locate(name_or_folder: str | os.PathLike[str]) -> ModelFiles:
    """A folder if there is one of that name, and otherwise a model on the Hub."""
    name = os.fspath(name_or_folder)
    if not name:
        raise ty.ModelError("the model's name is empty")
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return ModelFiles(name, Path(path))
    if os.path.exists(path):
        raise ty.FileError(f"{name} is a file: give the folder that holds config.json")
    if not isinstance(name_or_folder, str) or os.path.isabs(path) or name.startswith("."):
        raise ty.FileError(f"there is no folder {name}")
    return HubFiles(name)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ty.FileError(f"{path} is not UTF-8 text") from None
    except OSError as error:
        raise ty.FileError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def models_extra() -> Iterator[None]:
    """Around the import of an optional dependency: says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ty.ModelError(
            f"this needs the package {error.name}: install Tarry with its `models` extra"
        ) from None


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise ty.ModelError(
            f"{name!r} is neither a folder nor a Hugging Face name such as openai-community/gpt2"
        ) from None
    except errors.GatedRepoError:
        raise ty.ModelError(
            f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise ty.ModelError(
            f"there is no folder {name}, and no such model on the Hugging Face Hub: "
            "check the spelling, or run `hf auth login` if it is private"
        ) from None
    # The client lets through the errors of its HTTP library, which differs between its versions.
    except Exception as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.HfHubHTTPError):
            reason = f"the Hugging Face Hub answered with status {cause.response.status_code}"
        elif isinstance(cause, errors.OfflineModeIsEnabled):
            reason = "HF_HUB_OFFLINE forbids downloading it"
        elif isinstance(error, errors.LocalEntryNotFoundError):
            reason = f"the Hugging Face Hub cannot be reached ({cause}): check the network"
        else:
            reason = f"downloading it failed ({error})"
        raise ty.ModelError(f"{name} is not on this machine, and {reason}") from error
