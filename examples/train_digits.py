"""Trains a small CNN on scikit-learn's handwritten digits: python examples/train_digits.py"""

import torch
from rich.progress import Progress
from sklearn.datasets import load_digits
from torch import nn

import ranvier.torch

EPOCHS, BATCH, HELD_OUT = 6, 96, 357

torch.manual_seed(0)
digits = load_digits()
order = torch.randperm(len(digits.target))
images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
labels = torch.tensor(digits.target)[order]

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(16, 32, 3),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.1),
    nn.Linear(128, 10),
)
batches = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(images[HELD_OUT:], labels[HELD_OUT:]), BATCH, shuffle=True
)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=EPOCHS * len(batches))


def train(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss


step = ranvier.torch.compile_step(train, model, optimizer)
with Progress() as progress:
    task = progress.add_task("compiling", total=EPOCHS * len(batches))
    for epoch in range(1, EPOCHS + 1):
        for batch in batches:
            loss = step(*batch)
            scheduler.step()
            progress.update(task, advance=1, description=f"epoch {epoch}, loss {loss:.3f}")
step.read_back()

guesses = ranvier.torch.trace(model.eval(), images[:HELD_OUT])(images[:HELD_OUT]).argmax(1)
print(f"Accuracy on {HELD_OUT} held-out digits: {(guesses == labels[:HELD_OUT]).float().mean():.1%}")
