"""Where a model's files are: in a folder, or on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
# How long a model that is on this machine waits for the Hub, to learn whether it is all here.
PATIENCE_SECONDS = 10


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
        self._is_whole = None if cached else True
        """Whether all the small files are here. None until one is missed."""
        super().__init__(name, cached or _download_small_files(name))

    def find(self, filename: str) -> Path | None:
        """Another program may have cached only part of a model, so a small file is asked for."""
        path, commit = super().find(filename), self.folder.name
        if path is not None or filename not in SMALL_FILES or _lacks(self.name, commit, filename):
            return path
        if self._is_whole is None:
            self._is_whole = _complete(self.name, commit)
            path = super().find(filename)
        if path is None and not self._is_whole:
            warnings.warn(
                f"{filename} of {self.name} is not on this machine, and the Hugging Face Hub could "
                "not be asked whether there is one. If there is, results will differ without it: "
                "run this once with a network",
                stacklevel=2,
            )
        return path

    def fetch(self, filename: str) -> Path | None:
        path = self.find(filename)
        if path is not None or filename in SMALL_FILES:
            return path
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        with _hub_errors(self.name):
            try:
                return Path(hf_hub_download(self.name, filename, revision=self.folder.name))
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


def _lacks(name: str, commit: str, filename: str) -> bool:
    """Whether the Hub has been asked for this very file, and said that there is none."""
    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

    return try_to_load_from_cache(name, filename, revision=commit) is _CACHED_NO_EXIST


def _is_listed(name: str, commit: str) -> bool:
    """Whether the client has the commit's list of files. If not, it takes any folder for whole."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        get_cached_repo_tree(name, revision=commit)
    except CachedRepoTreeNotFoundError:
        return False
    return True


def _hub_answers(name: str) -> bool:
    """One request. The client would try for the list of files for half a minute."""
    from huggingface_hub import model_info

    # It lets through the errors of its HTTP library, which differs between its versions.
    with suppress(Exception):
        model_info(name, timeout=PATIENCE_SECONDS)
        return True
    return False


def _complete(name: str, commit: str) -> bool:
    """Fetch the small files that the cache lacks. False if nobody can say which those are."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    if _is_listed(name, commit):
        with _hub_errors(name), suppress(LocalEntryNotFoundError):
            snapshot_download(
                name, revision=commit, allow_patterns=SMALL_FILES, local_files_only=True
            )
            return True
    elif not _hub_answers(name):
        return False
    _download_small_files(name, commit)
    return _is_listed(name, commit)


def _download_small_files(name: str, commit: str | None = None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        """This is the one bar that the client would also draw into a log file."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    bar = None if sys.stderr.isatty() else Hidden
    with _hub_errors(name):
        return Path(
            snapshot_download(name, revision=commit, allow_patterns=SMALL_FILES, tqdm_class=bar)
        )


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
