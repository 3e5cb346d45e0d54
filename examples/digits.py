"""Train a small convolutional network on scikit-learn's 8 x 8 images of digits.

The images are from the UCI data set "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak, and come with scikit-learn. A quarter of them are held out.
"""

import math

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tarry as ty
from tarry import nn, optim

EPOCHS, BATCH, RATE = 12, 64, 1e-2


def main() -> float:
    """Returns the accuracy on the held-out images."""
    digits = load_digits()
    pixels = (digits.images[:, None] / 16).astype(np.float32)
    images, held_images, labels, held_labels = train_test_split(
        pixels, digits.target, test_size=0.25, random_state=0, stratify=digits.target
    )

    ty.random.seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(32 * 4 * 4, 10),
    )
    optimizer = optim.AdamW(model, lr=RATE)

    def loss_of(model: nn.Module, images: ty.Tensor, labels: ty.Tensor) -> ty.Tensor:
        return nn.cross_entropy(model(images), labels)

    # A declared batch size serves the short last batch too, with no second compile.
    batch = ty.Dim("batch", min=2)
    inputs = [ty.InputInfo((batch, 1, 8, 8), ty.float32), ty.InputInfo((batch,), ty.int64)]

    @ty.compile(args=inputs)
    def step(images: ty.Tensor, labels: ty.Tensor) -> ty.Tensor:
        loss, gradients = ty.value_and_grad(loss_of)(model, images, labels)
        optimizer.step(gradients)
        return loss

    shuffling = np.random.default_rng(0)
    for epoch in range(EPOCHS):
        optimizer.lr = RATE * (1 + math.cos(math.pi * epoch / EPOCHS)) / 2
        batches = np.split(shuffling.permutation(len(images)), range(BATCH, len(images), BATCH))
        losses = [step(images[rows], labels[rows]).item() for rows in batches]
        print(f"epoch {epoch + 1:2}: loss {np.mean(losses):.4f}")

    guesses = ty.argmax(model.eval()(ty.asarray(held_images)), axis=1)
    accuracy = float(ty.mean(guesses == held_labels))
    print(f"{accuracy:.1%} of {len(held_labels)} held-out images are right")
    return accuracy


if __name__ == "__main__":
    main()
