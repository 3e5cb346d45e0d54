"""Fine-tune a language model on a text file, and continue the text's first words."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import tarry as ty
from tarry import models, nn, optim

WARM_UP_STEPS = 5
PROMPT_TOKENS, SAMPLE_TOKENS = 6, 20


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of UTF-8 text")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--batch", type=positive, default=4, help="passages in a step")
    parser.add_argument("--length", type=positive, default=64, help="tokens in a passage")
    parser.add_argument("--lr", type=float, default=1e-4, help="the highest learning rate")
    parser.add_argument("--save", type=Path, metavar="FILE", help="for the model's state_dict")
    return parser


def tokenizer_of(model: str) -> Tokenizer:
    if Path(model).is_dir():
        tokenizer = Tokenizer.from_str(Path(model, "tokenizer.json").read_text(encoding="utf-8"))
    else:
        tokenizer = Tokenizer.from_pretrained(model)
    # Some are saved with a length to cut or pad every text to.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def loss_of(model: nn.Module, passages: ty.Tensor) -> ty.Tensor:
    return nn.cross_entropy(model(passages[:, :-1]), passages[:, 1:], axis=-1)


def train(model: nn.Module, tokens: np.ndarray, flags: argparse.Namespace) -> list[float]:
    matrices = {name: x for name, x in model.named_parameters() if x.ndim > 1}
    vectors = {name: x for name, x in model.named_parameters() if x.ndim <= 1}
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = optim.AdamW(groups, lr=flags.lr, weight_decay=0.1)

    @ty.compile
    def step(passages: ty.Tensor) -> ty.Tensor:
        loss, gradients = ty.value_and_grad(loss_of)(model, passages)
        optim.clip_grad_norm(gradients, 1.0)
        optimizer.step(gradients)
        return loss

    passages = np.lib.stride_tricks.sliding_window_view(tokens, flags.length + 1)
    draws, losses = np.random.default_rng(0), []
    for number in range(1, flags.steps + 1):
        optimizer.lr = flags.lr * min(number / WARM_UP_STEPS, 1.0)
        losses.append(step(draws.choice(passages, flags.batch)).item())
        print(f"step {number}: loss {losses[-1]:.3f}")
    return losses


def main(argv: Sequence[str] | None = None) -> list[float]:
    """Returns the loss at each step."""
    parser = make_parser()
    flags = parser.parse_args(argv)
    if flags.save and not flags.save.parent.is_dir():
        parser.error(f"there is no folder {flags.save.parent} to save in")
    if flags.save and flags.save.is_dir():
        parser.error(f"--save takes a file, and {flags.save} is a folder")
    try:
        text = flags.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {flags.text} as UTF-8 text: {error}")
    if "\0" in text:
        parser.error(f"cannot read {flags.text} as UTF-8 text: it holds NULs, as UTF-16 does")
    try:
        model = models.load(flags.model).train()
        if not hasattr(model, "generate"):
            parser.error(f"{flags.model} is not a model that continues text")
        tokenizer = tokenizer_of(flags.model)
        tokens = np.array(tokenizer.encode(text).ids, np.int64)
        if len(tokens) <= flags.length:
            parser.error(f"{flags.text} has {len(tokens)} tokens: --length must be less than that")
        losses = train(model, tokens, flags)
        if flags.save:
            ty.save(flags.save, model.state_dict())
        prompt = tokens[:PROMPT_TOKENS].tolist()
        print(tokenizer.decode([*prompt, *model.eval().generate(prompt, SAMPLE_TOKENS)]))
    except ty.TarryError as error:
        parser.error(error.message)
    except OSError as error:
        parser.error(str(error))
    return losses


if __name__ == "__main__":
    main()
