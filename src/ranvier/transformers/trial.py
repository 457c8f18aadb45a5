"""Shows in eager PyTorch, before anything is compiled, that the steps give the model's own logits."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ranvier.transformers.common import agree
from ranvier.transformers.decoder import Decoder, Rows, Sizes, default_positions
from ranvier.transformers.steps import Steps, arguments_for

TRIAL_LENGTH = 8
_TRIAL_SOURCE = 4


class Unfit(Exception):
    """Why some steps cannot stand in for a model."""


def trial_rows(model: PreTrainedModel, source_shape: tuple[int, int] | None, masks_source: bool) -> Rows:
    """One row, padded on the left. Its source is padded on the right."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    tokens = torch.randint(min(vocabulary, 1000), (1, TRIAL_LENGTH), generator=generator)
    mask = (torch.arange(TRIAL_LENGTH)[None] > 0).long()
    source = source_mask = None
    if source_shape:
        source = torch.randn(1, *source_shape, generator=generator).to(model.dtype)
        source_mask = (torch.arange(source_shape[0])[None] < _TRIAL_SOURCE).long() if masks_source else None
    return Rows(tokens, default_positions(mask, True), mask, source, source_mask)


def try_out(kind: type[Decoder], steps: Steps, sizes: Sizes, rows: Rows) -> bool:
    """Continues a padded prompt twice, and then starts one that is not padded. Gives `Sizes.counts_padding`."""
    model = steps.model
    methods = {name: getattr(steps, method) for name, (method, _) in kind.calls(sizes, rows).items()}
    decoder = kind(SimpleNamespace(**methods), sizes)

    def own_logits(positions: Tensor | None, mask: Tensor = rows.mask) -> Tensor:
        source = rows.source if rows.source is None or rows.source_mask is None else rows.source[:, :_TRIAL_SOURCE]
        arguments = arguments_for(model, rows.tokens, positions, mask, source, None)
        logits: Tensor = model(**arguments, use_cache=False).logits
        return logits

    expected = own_logits(rows.positions)
    unpadded = replace(rows, mask=torch.ones_like(rows.mask))
    requests = [(rows.first(end), seen, expected[:, end - 1]) for seen, end in ((0, 3), (3, 6), (6, 7))]
    requests.append((unpadded.first(7), 0, own_logits(rows.positions, unpadded.mask)[:, 6]))
    if not all(agree(decoder.logits(start, seen, 1)[:, 0], logits) for start, seen, logits in requests):
        raise Unfit("its logits change when its tokens are padded or come in chunks")
    by_default = own_logits(None)[:, 1:]
    if agree(expected[:, 1:], by_default):
        return True
    if agree(own_logits(default_positions(rows.mask, False))[:, 1:], by_default):
        return False
    raise Unfit("it numbers its positions in a way of its own")
