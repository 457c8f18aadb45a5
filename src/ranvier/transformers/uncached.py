"""The last resort for a model whose cache cannot have a fixed size: each token runs its whole sequence again."""

from torch import Tensor

from ranvier.transformers.decoder import Calls, Decoder, Rows, Sizes
from ranvier.transformers.steps import Steps, arguments_for


class UncachedSteps(Steps):
    def prefill(
        self,
        tokens: Tensor,
        positions: Tensor,
        mask: Tensor | None,
        last: Tensor,
        source: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> Tensor:
        arguments = arguments_for(self.model, tokens, positions, mask, source, source_mask)
        return self.pick(arguments | {"use_cache": False}, last)


class UncachedDecoder(Decoder):
    kind = "nothing"

    @staticmethod
    def calls(sizes: Sizes, rows: Rows) -> Calls:
        return {f"prefill_{width}": ("prefill", rows.prefill_inputs(1, width)) for width in sizes.buckets}

    def _can_resume(self, cached: Rows, seen: int) -> bool:
        return False

    def _step(self, rows: Rows, done: int, end: int) -> tuple[int, Tensor]:
        width = next(width for width in self.sizes.buckets if width >= end)
        return end, getattr(self.steps, f"prefill_{width}")(*rows.prefill_inputs(end, width))
