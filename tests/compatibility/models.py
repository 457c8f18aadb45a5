"""The models behind the saved files. They must stay as they are, or the files would no longer be theirs."""

import torch
from torch import nn

CONTROL = """HloModule control
below {
  carried = (s32[], s32[], f32[4]) parameter(0)
  i = s32[] get-tuple-element(carried), index=0
  limit = s32[] get-tuple-element(carried), index=1
  ROOT below = pred[] compare(i, limit), direction=LT
}
turn {
  carried = (s32[], s32[], f32[4]) parameter(0)
  i = s32[] get-tuple-element(carried), index=0
  limit = s32[] get-tuple-element(carried), index=1
  x = f32[4] get-tuple-element(carried), index=2
  one = s32[] constant(1)
  next = s32[] add(i, one)
  factors = f32[4] constant({2, -1, 0.5, 3})
  y = f32[4] multiply(x, factors)
  ROOT turned = (s32[], s32[], f32[4]) tuple(next, limit, y)
}
sorted_less {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT less = pred[] compare(a, b), direction=LT
}
sorted {
  x = f32[4] parameter(0)
  ROOT y = f32[4] sort(x), dimensions={0}, to_apply=sorted_less
}
negated {
  x = f32[4] parameter(0)
  ROOT y = f32[4] negate(x)
}
ENTRY main {
  x = f32[4] parameter(0)
  limit = s32[] parameter(1)
  sorts = pred[] parameter(2)
  wide = s64[2] parameter(3)
  zero = s32[] constant(0)
  first = (s32[], s32[], f32[4]) tuple(zero, limit, x)
  last = (s32[], s32[], f32[4]) while(first), condition=below, body=turn
  y = f32[4] get-tuple-element(last), index=2
  z = f32[4] conditional(sorts, y, y), true_computation=sorted, false_computation=negated
  doubled = s64[2] add(wide, wide)
  ROOT results = (f32[4], s64[2]) tuple(z, doubled)
}"""


def ramp(*shape, phase=0.0):
    """No random numbers, since another PyTorch may draw others."""
    return torch.arange(float(torch.Size(shape).numel())).mul(0.7).add(phase).sin().reshape(shape)


def filled(model, phase=0.0):
    for index, weight in enumerate(model.parameters()):
        weight.data = 0.3 * ramp(*weight.shape, phase=index + phase)
    return model.eval()


class Reader(nn.Module):
    """A gather, a convolution, attention, a counted loop and state, and a sort that is left to the host."""

    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.rnn = nn.Embedding(11, 8), nn.Conv1d(8, 8, 3, padding=1), nn.RNN(8, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, tokens, scale):
        x = self.conv(self.embed(tokens).mT).mT
        x = nn.functional.scaled_dot_product_attention(x, x, x)
        y = self.rnn(x[0])[0]
        self.total += y[-1]
        return {"ranked": y.sort(0).values * scale, "total": self.total.clone()}


def by_length(inputs: list[torch.Tensor]):
    return inputs, torch.tensor(int(inputs[0].shape[0] > 2))


class Cached(nn.Module):
    def __init__(self, length=4):
        super().__init__()
        self.cache = nn.Parameter(torch.zeros(length), requires_grad=False)

    def forward(self, x):
        updated = self.cache + x
        return updated.sum(), updated


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += self.layer(x).sum(0)
        return self.total * 2


def carried(x, state, written):
    """`state` is aliased to the last output."""
    written.mul_(2)
    return torch.complex(x, state), state + x


def pad_to_bucket(inputs: list[torch.Tensor]):
    index = int(len(inputs[0]) > 2)
    return [nn.functional.pad(inputs[0], [0, [2, 4][index] - len(inputs[0])])], torch.tensor(index)


def cut_state(shapes: list[list[list[int]]], states: list[torch.Tensor], index: torch.Tensor):
    return [states[0][: shapes[int(index)][0][0]]]


def lookup():
    return filled(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2), nn.Tanh()))


def recurrent():
    return filled(nn.GRU(3, 4, batch_first=True))
