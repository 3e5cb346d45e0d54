"""Checkpoints, and what is made from them once: the peers' own formats and the right answers.

What is made stays in the user's cache folder under `tarry-benchmarks`, by the checkpoint's commit.
"""

import os
from collections.abc import Callable
from pathlib import Path

from benchmarks import report
from benchmarks.workers import NO_TELEMETRY, Worker, kept_folder, scratch_folder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def download(model: str, *filenames: str) -> Path:
    """The model's folder, with these files in it. The network is used only for a missing one."""
    os.environ.update(NO_TELEMETRY)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for filename in filenames:
        path = try_to_load_from_cache(model, filename)
        if not isinstance(path, str):
            path = hf_hub_download(model, filename)
    return Path(path.removesuffix(filename))


def checkpoint(model: str) -> Path:
    tokenizer = [] if model == RESNET else ["tokenizer.json"]
    return download(model, "config.json", "model.safetensors", *tokenizer)


def made(folder: Path, name: str, make: Callable[..., object], *arguments: object) -> Path:
    """The file that `make(path, *arguments)` writes from the checkpoint in `folder`.

    It runs in a worker, so that no library's threads are left behind in this process.
    """
    path = kept_folder() / folder.name / name
    if not path.exists():
        report.progress.print(f"making {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"partial-{os.getpid()}-{name}")
        try:
            with scratch_folder() as scratch, Worker(scratch) as worker:
                worker.start(make, partial, *arguments)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return path
