"""The calls of a generating model that are traced: each is the model's own `forward`, over a cache of fixed size."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin
from transformers.modeling_outputs import BaseModelOutput

from ranvier.transformers.common import takes

STATE = "cache"
"""The start of the name of every tensor on the device that a prompt leaves its mark on."""


class Store(nn.Module):
    """One layer's keys and values, as [batch, heads, length, features]. The first that it is given tell their shape."""

    keys: Tensor | None
    values: Tensor | None

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.register_buffer("keys", None, persistent=False)
        self.register_buffer("values", None, persistent=False)

    def allocate(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = (x.new_zeros(*x.shape[:2], self.length, x.shape[3]) for x in (keys, values))


class Layer(CacheLayerMixin):
    """Writes to a store from `offset` on, and reads its first `span` slots. Without an offset, it starts afresh."""

    is_compileable = True
    is_sliding = False  # The model's mask keeps the window, so a slot's number is always its token's.

    def __init__(self, store: Store, offset: Tensor | None, span: int) -> None:
        self.store, self.offset, self.span, self.is_initialized = store, offset, span, True
        self.keys, self.values = store.keys, store.values

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.store.allocate(key_states, value_states)
        self.keys, self.values = self.store.keys, self.store.values

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.keys is None:
            self.lazy_initialization(key_states, value_states)
        assert self.keys is not None and self.values is not None
        count = key_states.shape[2]
        if self.offset is None:
            self.keys[:, :, :count], self.values[:, :, :count] = key_states, value_states
            return key_states, value_states
        slots = torch.arange(count, device=key_states.device) + self.offset
        self.keys.index_copy_(2, slots, key_states)
        self.values.index_copy_(2, slots, value_states)
        return self.keys[:, :, : self.span], self.values[:, :, : self.span]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.span, 0

    def get_seq_length(self) -> Any:
        return 0 if self.offset is None else self.offset

    def get_max_length(self) -> int:
        return self.store.length


class Steps(nn.Module):
    """`source` is what the encoder of an encoder-decoder gave, and has `source_shape` in each row."""

    def __init__(self, model: PreTrainedModel, layers: int, length: int, source_shape: tuple[int, int] | None) -> None:
        super().__init__()
        self.model, self.source_shape = model, source_shape
        own = nn.ModuleList(Store(length) for _ in range(layers))
        cross = nn.ModuleList(Store(source_shape[0]) for _ in range(layers)) if source_shape else nn.ModuleList()
        self.cache: Any = nn.ModuleDict({"own": own, "cross": cross})

    @property
    def has_keys(self) -> bool:
        return any(store.keys is not None for store in self.cache.own)

    def resize(self, batch_size: int) -> None:
        """Empties the cache, and gives it that many rows."""
        for part in self.cache.modules():
            for name, tensor in list(part.named_buffers(recurse=False)):
                setattr(part, name, tensor.new_zeros(batch_size, *tensor.shape[1:]))

    def prefill(
        self,
        tokens: Tensor,
        positions: Tensor,
        mask: Tensor | None,
        last: Tensor,
        source: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> Tensor:
        """Starts the cache with `tokens`, and gives the logits of column `last`. `mask` is as wide as they are."""
        return self._logits(tokens, positions, mask, None, last, source, source_mask)

    def extend(
        self,
        tokens: Tensor,
        positions: Tensor,
        mask: Tensor,
        offset: Tensor,
        last: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> Tensor:
        """Writes `tokens` to the cache from slot `offset` on. `mask` is as wide as the part that is read."""
        unread = None
        if self.source_shape:  # Cross-attention reads the cache, but tells that it is cross-attention by its source.
            unread = torch.zeros(len(tokens), *self.source_shape, dtype=self.model.dtype, device=tokens.device)
        return self._logits(tokens, positions, mask, offset, last, unread, source_mask)

    def forget(self, offset: Tensor, count: int) -> None:
        """Zeroes that many slots from `offset` on."""
        for tensor in self.cache.own.buffers():
            slots = torch.arange(count, device=tensor.device) + offset
            tensor.index_copy_(2, slots, tensor.new_zeros(*tensor.shape[:2], count, tensor.shape[3]))

    def reorder(self, rows: Tensor) -> None:
        for tensor in self.cache.buffers():
            tensor.copy_(tensor.index_select(0, rows))

    def own_layers(self, offset: Tensor | None, width: int, mask_width: int) -> list[Any]:
        return [Layer(store, offset, mask_width) for store in self.cache.own]

    def _logits(
        self,
        tokens: Tensor,
        positions: Tensor,
        mask: Tensor | None,
        offset: Tensor | None,
        last: Tensor | None,
        source: Tensor | None,
        source_mask: Tensor | None,
    ) -> Tensor:
        width = tokens.shape[1]
        layers = self.own_layers(offset, width, width if mask is None else mask.shape[1])
        for layer in layers:
            # Told so, transformers builds a mask without looking at its values. Otherwise it may build none.
            layer.is_compileable = mask is not None
        cache = Cache(layers=layers)
        if self.source_shape:
            cross: list[Any] = [Layer(store, None, store.length) for store in self.cache.cross]
            cache = EncoderDecoderCache(cache, Cache(layers=cross))
            cache.is_updated = dict.fromkeys(range(len(cross)), offset is not None)
        arguments = arguments_for(self.model, tokens, positions, mask, source, source_mask)
        return self.pick(arguments | {"cache": cache, "use_cache": True}, last)

    def pick(self, arguments: dict[str, Any], last: Tensor | None) -> Tensor:
        """The logits of column `last`, or of the only one."""
        if last is not None and takes(self.model.forward, "logits_to_keep"):
            arguments["logits_to_keep"] = last
        logits: Tensor = self.model(**arguments).logits
        return logits if last is None or logits.shape[1] == 1 else logits.index_select(1, last)


def arguments_for(
    model: PreTrainedModel,
    tokens: Tensor,
    positions: Tensor | None,
    mask: Tensor | None,
    source: Tensor | None,
    source_mask: Tensor | None,
) -> dict[str, Any]:
    prefix = "" if source is None else "decoder_"
    arguments: dict[str, Any] = {f"{prefix}input_ids": tokens, f"{prefix}attention_mask": mask, "return_dict": True}
    if takes(model.forward, f"{prefix}position_ids"):
        arguments[f"{prefix}position_ids"] = positions
    if source is not None:
        arguments["encoder_outputs"] = BaseModelOutput(last_hidden_state=source)
    if source_mask is not None:
        arguments["attention_mask"] = source_mask
    return arguments
