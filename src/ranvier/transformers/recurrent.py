"""Models whose layers keep a running state, such as Mamba's or linear attention's, perhaps beside keys and values.

A token cannot be taken back out of such a state. So a prompt is never padded: it goes in chunks that add up to it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import (
    CacheLayerMixin,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from ranvier.torch.errors import InputValueError
from ranvier.transformers.common import lengthened
from ranvier.transformers.decoder import Calls, Decoder, Rows, Sizes
from ranvier.transformers.steps import Layer, Steps, Store

WIDTHS = (2, 8, 64)
"""Most models ignore the mask of a single token. With a width of 2, only a prompt's last token can be left single."""
LAYERS = {LinearAttentionLayer, LinearAttentionAndFullAttentionLayer, LinearAttentionAndSlidingWindowAttentionLayer}


class _Memory(nn.Module):
    """Zeros in the shapes of what one layer of transformers' own cache holds."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.count = layer.number_of_states if isinstance(layer, LinearAttentionLayer) else 0
        for index in range(self.count):
            for kind, state in ("conv", layer.conv_states[index]), ("recurrent", layer.recurrent_states[index]):
                self.register_buffer(f"{kind}_{index}", state if state is None else torch.zeros_like(state), False)


class _RecurrentLayer(Layer, LinearAttentionLayer):  # type: ignore[misc]
    """It always has a previous state, since one of zeros stands for none."""

    def __init__(self, store: Store, memory: _Memory, offset: Tensor, span: int) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=memory.count)
        Layer.__init__(self, store, offset, span)
        self.cumulative_length_linear = offset.clone()
        for index in range(memory.count):
            conv = self.conv_states[index] = getattr(memory, f"conv_{index}")
            self.recurrent_states[index] = getattr(memory, f"recurrent_{index}")
            self.conv_kernel_size[index] = None if conv is None else conv.shape[-1]
            self.is_conv_states_initialized[index] = conv is not None
            self.is_recurrent_states_initialized[index] = self.recurrent_states[index] is not None
            self.has_previous_state[index] = True


class RecurrentSteps(Steps):
    """Its `extend` takes the mask of `_inputs_for`. `example` is a cache that the model has filled."""

    def __init__(self, model: PreTrainedModel, example: DynamicCache, length: int) -> None:
        super().__init__(model, len(example.layers), length, None)
        self.cache["memory"] = nn.ModuleList(map(_Memory, example.layers))
        for store, layer in zip(self.cache.own, example.layers, strict=True):
            if isinstance(layer, CacheLayerMixin) and layer.keys is not None:
                store.allocate(layer.keys, layer.values)

    def clear(self) -> None:
        for tensor in self.cache.buffers():
            tensor.zero_()

    def own_layers(self, offset: Tensor | None, width: int, mask_width: int) -> list[Any]:
        assert offset is not None
        span = mask_width - width
        return [
            _RecurrentLayer(store, memory, offset, span) if memory.count else Layer(store, offset, span)
            for store, memory in zip(self.cache.own, self.cache.memory, strict=True)
        ]


def _inputs_for(rows: Rows, start: int, end: int, width: int, span: int) -> tuple[Any, ...]:
    """Attention reads a mask from its start, and a recurrent layer from its end, so the new tokens' comes twice."""
    tokens, positions, mask, *rest = rows.extend_inputs(start, end, width, max(span, end))
    return tokens, positions, torch.cat([mask[:, :span], lengthened(rows.mask[:, start:end], width, 1)], 1), *rest


class RecurrentDecoder(Decoder):
    """With no buckets, it takes a prompt one token at a time."""

    kind = "recurrent"

    @staticmethod
    def calls(sizes: Sizes, rows: Rows) -> Calls:
        calls = {f"decode_{span}": ("extend", _inputs_for(rows, 1, 2, 1, span)) for span in sizes.spans}
        for width in sizes.buckets:
            calls[f"extend_{width}"] = "extend", _inputs_for(rows, 0, 2, width, sizes.spans[-1])
        return calls | {"clear": ("clear", ())}

    def _can_resume(self, cached: Rows, seen: int) -> bool:
        return seen == cached.tokens.shape[1]

    def _step(self, rows: Rows, done: int, end: int) -> tuple[int, Tensor]:
        if not done:
            self.steps.clear()
        width = max((width for width in self.sizes.buckets if width <= end - done), default=1)
        end = done + width
        if width > 1:
            name, span = f"extend_{width}", self.sizes.spans[-1]
        elif self.sizes.buckets and ((rows.mask[:, done] == 0) & rows.mask[:, end:].any(1)).any():
            problem = "a recurrent model gives only the last logits of a row that is padded on the left"
            raise InputValueError("wrong-inputs", f"{problem}. Pass logits_to_keep=1, or pad on the right.")
        else:
            span = self.sizes.span_for(end)
            name = f"decode_{span}"
        return end, getattr(self.steps, name)(*_inputs_for(rows, done, end, width, span))
