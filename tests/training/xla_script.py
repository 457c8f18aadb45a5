"""A training loop as torch_xla's users write it. It knows nothing of Ranvier."""

import json
import sys

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import nn
from torch_xla.debug import metrics


def main(index, dropout, reads_early):
    torch.manual_seed(0)
    device = "xla"
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(36, 10),
        nn.LogSoftmax(1),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    images, labels, losses = torch.randn(16, 1, 8, 8), torch.randint(10, (16,)), []
    for _ in range(6):
        optimizer.zero_grad()
        loss = nn.functional.nll_loss(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        if reads_early:
            loss.item()
        xm.mark_step()
        scheduler.step()
        losses.append(loss.item())
    executions = (metrics.metric_data("ExecuteTime") or [0])[0]
    print(json.dumps({"values": losses + model[1].running_var.cpu().tolist(), "executions": executions}))


if __name__ == "__main__":
    torch_xla.launch(main, args=(float(sys.argv[1]), "--read-early" in sys.argv))
