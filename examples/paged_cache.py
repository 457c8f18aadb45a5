"""The entry points that a serving engine needs, with SmolLM2: python examples/paged_cache.py

Each row of a batch has its own position, and its own list of pages in one pool of keys and values on the device. So a
request joins or leaves between any two steps, and no cache is copied.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ranvier.torch
from ranvier.torch import Example

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "A compiler is a program that turns source code into", "One, two, three,"]
NEW_TOKENS = 4
PAGE, PAGES, PAGES_IN_A_ROW, ROWS = 8, 5, 2, 2
SPARE = 0  # The page that idle rows write to, and that fills up a short table.


class Paged(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        config, self.model = model.config, model
        shape = PAGES, PAGE, config.num_key_value_heads, config.head_dim
        self.pools = [[torch.zeros(shape), torch.zeros(shape)] for _ in range(config.num_hidden_layers)]

    def forward(self, tokens, positions, table):
        """Writes the tokens' keys and values to their pages, and picks the token that follows each."""
        pages, slots = table.gather(1, positions // PAGE), positions % PAGE

        def update(keys, values, layer, *_, **__):
            for pool, new in zip(self.pools[layer], (keys, values), strict=True):
                pool[pages, slots] = new.transpose(1, 2)
            return [pool[table].flatten(1, 2).transpose(1, 2) for pool in self.pools[layer]]

        visible = torch.arange(PAGES_IN_A_ROW * PAGE) <= positions[:, None, :, None]
        cache = SimpleNamespace(update=update)
        return self.model(tokens, attention_mask=visible, position_ids=positions, cache=cache).logits.argmax(-1)


@dataclass
class Request:
    tokens: list[int]
    end: int
    pages: list[int] = field(default_factory=list)

    def table(self):
        """Takes another page when the tokens need one."""
        while len(self.pages) * PAGE < len(self.tokens):
            self.pages.append(free.pop())
        return self.pages + [SPARE] * (PAGES_IN_A_ROW - len(self.pages))


def prefill(request):
    """A page at a time. Padding lands in slots that later tokens write over before they can see them."""
    for start in range(0, len(request.tokens), PAGE):
        chunk = request.tokens[start : start + PAGE]
        tokens, positions = torch.tensor([chunk + [0] * (PAGE - len(chunk))]), torch.arange(start, start + PAGE)
        chosen = steps.prefill(tokens, positions[None], torch.tensor([request.table()]))
    request.tokens.append(int(chosen[0, len(chunk) - 1]))


def decode(requests):
    rows = [([each.tokens[-1]], [len(each.tokens) - 1], each.table()) for each in requests]
    rows += [([0], [0], [SPARE] * PAGES_IN_A_ROW)] * (ROWS - len(rows))
    chosen = steps.decode(*map(torch.tensor, zip(*rows, strict=True)))
    for request, token in zip(requests, chosen, strict=False):
        request.tokens.append(int(token))


def example(rows, width):
    positions = torch.arange(rows * width).view(rows, width)
    return Example("forward", torch.zeros_like(positions), positions, torch.full((rows, PAGES_IN_A_ROW), SPARE))


model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), AutoTokenizer.from_pretrained(NAME)
steps = ranvier.torch.trace_module(Paged(model), {"prefill": example(1, PAGE), "decode": example(ROWS, 1)})

requests = [Request(tokens, len(tokens) + NEW_TOKENS) for tokens in tokenizer(PROMPTS).input_ids]
free, waiting, running = [page for page in range(PAGES) if page != SPARE], list(requests), []
while waiting or running:
    if waiting and len(running) < ROWS:
        running.append(waiting.pop(0))
        prefill(running[-1])
    decode(running)
    for request in [each for each in running if len(each.tokens) == each.end]:
        running.remove(request)
        free += request.pages
        print(tokenizer.decode(request.tokens))

for prompt, request in zip(PROMPTS, requests, strict=True):
    expected = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=NEW_TOKENS)
    assert request.tokens == expected[0].tolist()
print("Eager PyTorch agrees.")
