"""Shows in eager PyTorch, before anything is compiled, that the steps give the model's own logits."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ranvier.errors import UnsupportedError
from ranvier.torch.errors import InputValueError
from ranvier.transformers import recurrent
from ranvier.transformers.common import agree
from ranvier.transformers.decoder import Rows, default_positions
from ranvier.transformers.steps import Steps, arguments_for

TRIAL_LENGTH = 8
_TRIAL_SOURCE = 4


def refusal(model: PreTrainedModel, cause: str) -> UnsupportedError:
    advice = "ranvier.torch.trace can still compile a call with use_cache=False."
    return UnsupportedError("unsupported-model", f"{type(model).__name__} cannot generate, because {cause}. {advice}")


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


def try_out(steps: Steps, rows: Rows) -> bool:
    """Gives `Sizes.counts_padding`."""
    model = steps.model

    def own_logits(positions: Tensor | None) -> Tensor:
        source = rows.source if rows.source is None or rows.source_mask is None else rows.source[:, :_TRIAL_SOURCE]
        arguments = arguments_for(model, rows.tokens, positions, rows.mask, source, None)
        logits: Tensor = model(**arguments, use_cache=False).logits
        return logits

    expected = own_logits(rows.positions)
    if isinstance(steps, recurrent.RecurrentSteps):
        chunks, span = [(0, 3), (3, 6), (6, 7)], TRIAL_LENGTH if steps.has_keys else 0
        found = [steps.extend(*recurrent.inputs_for(rows, a, b, b - a, span)) for a, b in chunks]
    else:
        found = [
            steps.prefill(*rows.prefill_inputs(3, 5)),
            steps.extend(*rows.extend_inputs(3, 6, 4, TRIAL_LENGTH)),
            steps.extend(*rows.extend_inputs(6, 7, 1, TRIAL_LENGTH - 1)),
        ]
    if not all(agree(x[:, 0], expected[:, end - 1]) for x, end in zip(found, (3, 6, 7), strict=True)):
        cause = (
            "its logits change with a cache of fixed size: a token sees later ones, or depends on the cache's length"
        )
        raise refusal(model, cause)
    by_default = own_logits(None)[:, 1:]
    if agree(expected[:, 1:], by_default):
        return True
    if agree(own_logits(default_positions(rows.mask, False))[:, 1:], by_default):
        return False
    raise refusal(model, "it numbers its positions in a way of its own")


def check_last_position(steps: Steps, rows: Rows, max_length: int) -> None:
    """A table of positions that is too short would otherwise show only in the middle of a long answer."""
    if not steps.has_keys:
        return
    last = torch.tensor(max_length - 1)
    mask = torch.ones(1, max_length + isinstance(steps, recurrent.RecurrentSteps), dtype=torch.long)
    try:
        steps.extend(rows.tokens[:, :1], last.view(1, 1), mask, last, None, rows.source_mask)
    except (IndexError, RuntimeError) as error:
        problem = f"{type(steps.model).__name__} has fewer positions than max_length={max_length} ({error})"
        raise InputValueError("bad-option", f"{problem}. Its config gives their number.") from error
