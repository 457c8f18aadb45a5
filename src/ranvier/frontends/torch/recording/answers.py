"""What a model is told when it asks whether it is being compiled, and what else is changed while one is recorded."""

import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.jit._fuser import optimized_execution

from ranvier.frontends.torch.sources import Place, user_place

RECORDING = threading.RLock()
"""Held while anything is recorded, since PyTorch keeps some of the settings for that in globals."""

_LOGGERS = ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.recording")
_DELEGATES = ("is_compiling", "is_exporting")


@contextmanager
def answering(is_compiled: bool, asked: list[Place]) -> Iterator[None]:
    """Other threads get PyTorch's own answers. `asked` gains the place of each question."""
    thread = threading.get_ident()

    def replaced(name: str, answer: Callable[[str, str], bool | None]) -> Any:
        original = getattr(torch.compiler, name)

        def ask() -> bool:
            frame = sys._getframe(1)
            is_ours = threading.get_ident() == thread
            said = answer(frame.f_globals.get("__name__", ""), frame.f_code.co_name) if is_ours else None
            return original() if said is None else said

        return patch.object(torch.compiler, name, ask)

    def whether_compiled(module: str, function: str) -> bool | None:
        if module.startswith("torch.") and function not in _DELEGATES:
            # These layers then keep off fused paths that look at a mask's values.
            return True if module == nn.TransformerEncoder.__module__ else None
        asked.append(user_place())
        return is_compiled

    def whether_in_dynamo(module: str, _: str) -> bool | None:
        """Told so, `cond` and its kin hand over their functions without compiling them first."""
        return True if module.startswith(("torch._higher_order_ops.", "torch.nn.attention.flex_attention")) else None

    with (
        replaced("is_compiling", whether_compiled),
        replaced("is_exporting", whether_compiled),
        replaced("is_dynamo_compiling", whether_in_dynamo),
    ):
        yield


@contextmanager
def unlogged(*names: str) -> Iterator[None]:
    """Silences in this thread those loggers, which log the errors that they also raise."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            logger.addFilter(is_of_another_thread)
            stack.callback(logger.removeFilter, is_of_another_thread)
        yield


@contextmanager
def settings() -> Iterator[None]:
    with RECORDING, unlogged(*_LOGGERS), ExitStack() as stack:
        # Without oneDNN, recurrent layers are matmuls and not its opaque kernel.
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        stack.enter_context(optimized_execution(False))
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        yield


@contextmanager
def encoders_as_in_eager(layers: Iterable[nn.Module]) -> Iterator[None]:
    """In inference `nn.TransformerEncoder` leaves out padding that comes last, and gives zeros in its place."""
    thread = threading.get_ident()

    def zero_padding(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        frame: Any = sys._getframe()
        while frame and frame.f_code is not nn.TransformerEncoder.forward.__code__:
            frame = frame.f_back
        encoder, mask = frame and frame.f_locals["self"], kwargs.get("src_key_padding_mask")
        if threading.get_ident() != thread or not encoder or mask is None or kwargs.get("src_mask") is not None:
            return output
        needs_gradients = torch.is_grad_enabled() and output.requires_grad
        is_fast = getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
        if not is_fast or encoder.layers[0].training or output.ndim != 3 or needs_gradients:
            return output
        padding = mask != 0
        comes_last = (padding[:, :-1] <= padding[:, 1:]).all()
        return output.masked_fill((padding & comes_last)[..., None], 0)

    with ExitStack() as stack:
        for encoder in layers:
            if isinstance(encoder, nn.TransformerEncoder) and len(encoder.layers):
                stack.enter_context(encoder.layers[-1].register_forward_hook(zero_padding, with_kwargs=True))
        yield
