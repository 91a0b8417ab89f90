"""What each layer runs on when an experiment decodes: in the prefill, and in the steps after it."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from praxis import base_layer, pax_fiddle

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.tools.preflight import census
from praxis_cudnn_attn.tools.preflight.census import Layers
from praxis_cudnn_attn.tools.preflight.job import Job


def layers(
    job: Job, task: Any, specs: Any, devices: Sequence[Any]
) -> tuple[tuple[Layers, ...], list[str]]:
    """The layers, and notes. Prompts are as long as the training rows, if the decoder has room."""
    if not job.decodes:
        return (), []
    model = pax_fiddle.instantiate(task).model
    context = base_layer.JaxContext.HParams(do_eval=True)

    def decode(variables: Any, batch: Any) -> Any:
        # Praxis's sampler cannot take a typed key when it draws several samples.
        rngs = {base_layer.RANDOM: jax.random.PRNGKey(0)}
        return model.apply(variables, batch, method=model.decode, mutable=True, rngs=rngs)

    try:
        with job.arrange(devices) if job.mesh else contextlib.nullcontext():
            with selection.recording():
                weights = model.abstract_init_with_metadata(specs)
            shapes = jax.tree.map(
                lambda one: jax.ShapeDtypeStruct(one.full_shape, one.dtype), weights
            )
            with census.taking() as seen, base_layer.JaxContext.new_context(hparams=context):
                jax.eval_shape(decode, shapes, _prompts(model, specs))
    except Exception as error:  # a model's `decode` may read fields that training has not
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return (), [f"Decoding could not be traced on a batch like the training one ({cause})."]
    prefill = (dataclasses.replace(group, form=f"prefill: {group.form}") for group in seen.layers())
    return (*prefill, *seen.steps()), []


def _prompts(model: Any, specs: Any) -> Any:
    decoder = getattr(model, "decoder_tpl", None)
    if decoder is None or "ids" not in specs or not getattr(decoder, "seqlen", 0):
        return specs
    rows, length = specs.ids.shape
    steps = decoder.max_decode_steps or 0
    room = decoder.seqlen - (max(steps) if isinstance(steps, Sequence) else steps)
    size = min(length, room) if room > 0 else length

    def cut(spec: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (rows, size) if spec.shape == (rows, length) else spec.shape, spec.dtype
        )

    return jax.tree.map(cut, specs)
