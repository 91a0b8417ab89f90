"""What each layer runs on when an experiment decodes: in the prefill, and in the steps after it."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from praxis import base_layer, pax_fiddle

from praxis_cudnn_attn.tools.preflight import census
from praxis_cudnn_attn.tools.preflight.census import Layers
from praxis_cudnn_attn.tools.preflight.job import Job

_STATES = base_layer.DECODE_CACHE, base_layer.PREFIX_DECODE_CACHE


class _Step(NamedTuple):
    """The outermost call of `extend_step`, with shapes in the place of its arrays."""

    path: tuple[str, ...]  # of the layer that was called
    states: dict[str, Any]  # that layer's caches, by collection
    arguments: tuple[Any, Any]  # the positional ones, and the keywords


def describe_layers(
    job: Job, task: Any, specs: Any, devices: Sequence[Any]
) -> tuple[tuple[Layers, ...], list[str]]:
    """Traces the task's decoding. Returns its attention layers, or else a note on why it cannot.

    The prompts are as long as the training rows in `specs`, if the decoder has room for that.
    """
    if not job.decodes:
        return (), ["Decoding is left out, since the experiment has no decode_datasets."]
    model = pax_fiddle.instantiate(task).model
    try:
        with _tracing_on(job, devices):
            weights = model.abstract_init_with_metadata(specs)
            with census.recording() as seen:
                _trace_decode(model, weights, specs)
    except Exception as error:  # a model's `decode` may read fields that training has not
        return (), [
            f"Decoding could not be traced on a batch like the training one ({_summary(error)})."
        ]

    stages = {"prefill": seen.layers(), "each token": seen.steps()}
    layers = []
    for stage, groups in stages.items():
        for group in groups:
            layers.append(dataclasses.replace(group, form=f"{stage}: {group.form}"))
    return tuple(layers), []


def lower_step(job: Job, task: Any, specs: Any, devices: Sequence[Any]) -> Any:
    """Lowers the model's `extend_step`, or returns a string that says why it cannot."""
    model = pax_fiddle.instantiate(task).model
    try:
        with _tracing_on(job, devices):
            weights = model.abstract_init_with_metadata(specs)
            step = _trace_decode(model, weights, specs)
            if step is None:
                return "Decoding calls no extend_step, so no step's memory is shown."
            return _lower_extend_step(model, step, _sharded_shapes(job, weights, devices))
    except Exception as error:  # a step may need more of `decode` around it than its arguments
        return f"A step of decoding could not be traced by itself ({_summary(error)})."


def _summary(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@contextlib.contextmanager
def _tracing_on(job: Job, devices: Sequence[Any]) -> Iterator[None]:
    """Enters the job's mesh, and hides the choices of backend from all but an inner census."""
    mesh = job.arrange(devices) if job.mesh else contextlib.nullcontext()
    with mesh, census.recording():
        yield


def _apply(model: Any, variables: Any, *args: Any, **options: Any) -> Any:
    """Applies the model in evaluation mode."""
    # Praxis's sampler cannot take a typed key when it draws several samples.
    rngs = {base_layer.RANDOM: jax.random.PRNGKey(0)}
    with base_layer.JaxContext.new_context(hparams=base_layer.JaxContext.HParams(do_eval=True)):
        return model.apply(variables, *args, rngs=rngs, **options)


def _trace_decode(model: Any, weights: Any, specs: Any) -> _Step | None:
    """Traces the model's `decode`, and returns its first step, or None if it takes none."""
    first_step: _Step | None = None

    def record_step(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        nonlocal first_step
        layer = context.module
        if context.method_name == "extend_step" and first_step is None:
            states = {name: layer.variables[name] for name in _STATES if name in layer.variables}
            state_shapes, argument_shapes = jax.eval_shape(lambda: (states, (args, kwargs)))
            first_step = _Step(layer.path, state_shapes, argument_shapes)
        return method(*args, **kwargs)

    shapes = jax.tree.map(
        lambda weight: jax.ShapeDtypeStruct(weight.full_shape, weight.dtype), weights
    )
    decode = functools.partial(_apply, model, method=model.decode, mutable=True)
    with nn.intercept_methods(record_step):
        jax.eval_shape(decode, shapes, _prompt_specs(model, specs))
    return first_step


def _sharded_shapes(job: Job, weights: Any, devices: Sequence[Any]) -> Any:
    """Returns the weights' shapes, with the shardings that Paxml gives them."""
    if job.mesh:
        mesh = job.arrange(devices)
        specs = base_layer.var_partition_specs(weights, mesh.devices.shape, mesh.axis_names)
    else:
        mesh = Mesh(devices[:1], ("only",))
        specs = jax.tree.map(lambda _: PartitionSpec(), weights)

    def with_sharding(weight: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(weight.full_shape, weight.dtype, sharding=sharding)

    return jax.tree.map(with_sharding, weights, specs)


def _lower_extend_step(model: Any, step: _Step, weights: Any) -> Any:
    """Lowers one step by itself, with its cache donated so that it is updated in place.

    The compiler shards the cache, by the layers' annotations.
    """

    def extend(model: Any, args: Any, kwargs: Any) -> Any:
        layer = operator.attrgetter(".".join(step.path))(model)
        return layer.extend_step(*args, **kwargs)

    def nest_under_path(state: Any) -> Any:
        for name in reversed(step.path):
            state = {name: state}
        return state

    def run(cache: Any, others: Any, arguments: Any) -> Any:
        variables = {base_layer.DECODE_CACHE: cache, **others}
        mutable = [base_layer.DECODE_CACHE]
        return _apply(model, variables, *arguments, method=extend, mutable=mutable)

    states = {name: nest_under_path(state) for name, state in step.states.items()}
    cache = states.pop(base_layer.DECODE_CACHE, {})
    return jax.jit(run, donate_argnums=0).lower(cache, {**weights, **states}, step.arguments)


def _prompt_specs(model: Any, specs: Any) -> Any:
    """Shortens the rows of `specs`, if the decoder needs that room for its new tokens."""
    decoder = getattr(model, "decoder_tpl", None)
    if decoder is None or "ids" not in specs or not getattr(decoder, "seqlen", 0):
        return specs
    rows, length = specs.ids.shape
    new_tokens = decoder.max_decode_steps or 0
    if isinstance(new_tokens, Sequence):
        new_tokens = max(new_tokens)
    room = decoder.seqlen - new_tokens
    prompt_length = min(length, room) if room > 0 else length

    def shorten(spec: Any) -> jax.ShapeDtypeStruct:
        shape = (rows, prompt_length) if spec.shape == (rows, length) else spec.shape
        return jax.ShapeDtypeStruct(shape, spec.dtype)

    return jax.tree.map(shorten, specs)
