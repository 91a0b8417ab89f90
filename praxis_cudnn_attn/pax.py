"""Turns fused attention on in a Pax config or experiment."""

from typing import Any

from praxis_cudnn_attn.attention.options import FIELDS, Options, shown_in_signature
from praxis_cudnn_attn.layers import conversion, linearity

_FLAG = "USE_CUDNN_FLASH_ATTENTION"
# The mixin's attribute for each option, such as CUDNN_ATTENTION_DTYPE for attention_dtype.
_ATTRIBUTES = {
    field.name: f"CUDNN_ATTENTION_{field.name.removeprefix('attention_').upper()}"
    for field in FIELDS
}


@shown_in_signature
def fuse_attention[C](config: C, backend: str | None = None, **options: Any) -> C:
    """Returns a copy of a task, model or layer config, with every attention template fused.

    Each template keeps its fields, so the variables and checkpoints stay the same. Call it last:
    some of Praxis's builders replace templates. Attention classes that stay stock are logged.

    Args:
      config: A `pax_fiddle.Config`. It is not changed.
      backend: "auto", which is what a converted template gets by default, or a backend's name.
      **options: The layers' other options, such as `attention_dtype`: see docs/api.md.
        Where one is None or left out, each template keeps what it has.

    Raises:
      ValueError: If the config has no attention that can be fused.
    """
    options = {"backend": backend, **options}
    unknown = options.keys() - _ATTRIBUTES.keys()
    if unknown:
        raise TypeError(f"Unknown option {min(unknown)!r}. Choose from: {', '.join(_ATTRIBUTES)}.")
    chosen = {name: value for name, value in options.items() if value is not None}
    Options(**chosen)  # A bad value raises now, and not when the model is traced.

    result = conversion.fuse(config, chosen)
    notes = [f"{name} stays stock, since {why}." for name, why in result.left_stock.items()]
    if not result.fused:
        contents = f"only {', '.join(result.left_stock)}" if notes else "no attention template"
        summary = f"fuse_attention converted nothing: the config has {contents}."
        raise ValueError(" ".join([summary, *notes]))
    for note in notes:
        linearity.report(note, is_about_a_template=True)
    fused: C = result.config
    return fused


class CudnnAttentionMixin:
    """Gives a Pax experiment a flag that fuses its attention.

    Attributes:
      USE_CUDNN_FLASH_ATTENTION: If False, the task is exactly the stock one.
      CUDNN_ATTENTION_BACKEND: `fuse_attention`'s `backend`. Each other option has such an
        attribute too: CUDNN_ATTENTION_DTYPE and CUDNN_ATTENTION_MAX_SEGMENTS.
    """

    USE_CUDNN_FLASH_ATTENTION: bool = False

    def __getattribute__(self, name: str) -> Any:
        """Wraps the `task` method, if the flag is set, so that its result is fused.

        `super().task()` bypasses this lookup. So the task is converted once, after every override
        of `task` has run, whatever the order of the experiment's bases.
        """
        attribute = super().__getattribute__(name)
        if name != "task" or not self.USE_CUDNN_FLASH_ATTENTION:
            return attribute

        def fused_task() -> Any:
            # At its git head, Paxml reads a flag of this name to pick a layer that drops the mask.
            # So the flag is off while the stock task is built.
            was_set_on_instance = _FLAG in vars(self)
            flag = self.USE_CUDNN_FLASH_ATTENTION
            self.USE_CUDNN_FLASH_ATTENTION = False
            try:
                stock_task = attribute()
            finally:
                self.USE_CUDNN_FLASH_ATTENTION = flag
                if not was_set_on_instance:  # Let the class decide again.
                    vars(self).pop(_FLAG, None)
            return fuse_attention(stock_task, **options_of(self))

        return fused_task


for _attribute in _ATTRIBUTES.values():
    setattr(CudnnAttentionMixin, _attribute, None)


def options_of(experiment: Any) -> dict[str, Any]:
    """Returns the arguments for `fuse_attention` that an experiment's attributes give."""
    return {name: getattr(experiment, attribute, None) for name, attribute in _ATTRIBUTES.items()}
