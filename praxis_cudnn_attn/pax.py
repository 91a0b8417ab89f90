"""Turns fused attention on in a Pax config or experiment."""

import logging
from typing import Any
from unittest import mock

from praxis_cudnn_attn.attention import api as attention
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.layers import conversion


def fuse_attention[C](
    config: C,
    backend: str | None = None,
    *,
    attention_dtype: Any = None,
    max_segments: int | None = None,
) -> C:
    """Returns a copy of a task, model or layer config, with every attention template fused.

    Each template keeps its fields, so the variables and checkpoints stay the same. Call it last:
    some of Praxis's builders replace templates. Attention classes that stay stock are logged.

    Args:
      config: A `pax_fiddle.Config`. It is not changed.
      backend: "auto", which is what a converted template gets by default, or a backend's name.
      attention_dtype: `jnp.bfloat16` lets a float32 model reach cuDNN, at lower precision.
      max_segments: A cuDNN call takes this many documents for each row. More take more calls.

    Raises:
      ValueError: If the config has no attention that can be fused.
    """
    if backend is not None:
        selection.check_backend(backend)
    attention.check_options(attention_dtype, max_segments)
    options = {"backend": backend, "attention_dtype": attention_dtype, "max_segments": max_segments}
    result = conversion.fuse(
        config, {name: value for name, value in options.items() if value is not None}
    )
    left_stock = ", ".join(result.left_stock)
    if not result.fused:
        found = (
            f"only {left_stock}, which has no fused counterpart"
            if left_stock
            else "no attention template"
        )
        raise ValueError(
            f"fuse_attention converted nothing: the config has {found}. "
            "Leave this model stock, or use one of the classes in docs/reference.md."
        )
    if left_stock:
        selection.log_once(
            logging.WARNING, f"fuse_attention left {left_stock} stock: it has no fused counterpart."
        )
    if result.dense_masks:
        selection.log_once(
            logging.WARNING,
            f"{', '.join(result.dense_masks)} still builds a T×S mask, because fuse_attention "
            "does not know it or a class in its stack. Results are exact; memory is not linear.",
        )
    fused: C = result.config
    return fused


class CudnnAttentionMixin:
    """Gives a Pax experiment a flag that fuses its attention.

    Attributes:
      USE_CUDNN_FLASH_ATTENTION: If False, the task is exactly the stock one.
      CUDNN_ATTENTION_BACKEND: See `fuse_attention`, as for the next two.
      CUDNN_ATTENTION_DTYPE: Its `attention_dtype`.
      CUDNN_ATTENTION_MAX_SEGMENTS: Its `max_segments`.
    """

    USE_CUDNN_FLASH_ATTENTION: bool = False
    CUDNN_ATTENTION_BACKEND: str | None = None
    CUDNN_ATTENTION_DTYPE: Any = None
    CUDNN_ATTENTION_MAX_SEGMENTS: int | None = None

    def __getattribute__(self, name: str) -> Any:
        # Wrapping the lookup, which `super().task()` bypasses, converts after every override of
        # `task`, and in any order of bases.
        found = super().__getattribute__(name)
        if name != "task" or not self.USE_CUDNN_FLASH_ATTENTION:
            return found

        def fused_task() -> Any:
            # At its git head, Paxml reads a flag of this name to pick a layer that drops the mask.
            with mock.patch.object(self, "USE_CUDNN_FLASH_ATTENTION", False):
                stock = found()
            return fuse_attention(
                stock,
                self.CUDNN_ATTENTION_BACKEND,
                attention_dtype=self.CUDNN_ATTENTION_DTYPE,
                max_segments=self.CUDNN_ATTENTION_MAX_SEGMENTS,
            )

        return fused_task
