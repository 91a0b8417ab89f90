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

    path: tuple[str, ...]
    states: dict[str, Any]
    arguments: tuple[Any, Any]


def layers(
    job: Job, task: Any, specs: Any, devices: Sequence[Any]
) -> tuple[tuple[Layers, ...], list[str]]:
    """The layers, and notes. Prompts are as long as the training rows, if the decoder has room."""
    if not job.decodes:
        return (), ["Decoding is left out, since the experiment has no decode_datasets."]
    model = pax_fiddle.instantiate(task).model
    try:
        with _decoding_on(job, devices):
            weights = model.abstract_init_with_metadata(specs)
            with census.taking() as seen:
                _trace(model, weights, specs)
    except Exception as error:  # a model's `decode` may read fields that training has not
        return (), [f"Decoding could not be traced on a batch like the training one {_why(error)}."]
    stages = {"prefill": seen.layers(), "each token": seen.steps()}
    found = (
        dataclasses.replace(group, form=f"{stage}: {group.form}")
        for stage, groups in stages.items()
        for group in groups
    )
    return tuple(found), []


def lower_step(job: Job, task: Any, specs: Any, devices: Sequence[Any]) -> Any:
    """The model's `extend_step`, which updates its cache in place, or else why there is none."""
    model = pax_fiddle.instantiate(task).model
    try:
        with _decoding_on(job, devices):
            weights = model.abstract_init_with_metadata(specs)
            if (step := _trace(model, weights, specs)) is None:
                return "Decoding calls no extend_step, so no step's memory is shown."
            return _lowered(model, step, _placed(job, weights, devices))
    except Exception as error:  # a step may need more of `decode` around it than its arguments
        return f"A step of decoding could not be traced by itself {_why(error)}."


def _why(error: Exception) -> str:
    return f"({type(error).__name__}: {str(error).partition(chr(10))[0]})"


@contextlib.contextmanager
def _decoding_on(job: Job, devices: Sequence[Any]) -> Iterator[None]:
    """Only a census inside it hears of the choices of backend."""
    with job.arrange(devices) if job.mesh else contextlib.nullcontext(), census.taking():
        yield


def _apply(model: Any, variables: Any, *args: Any, **options: Any) -> Any:
    # Praxis's sampler cannot take a typed key when it draws several samples.
    rngs = {base_layer.RANDOM: jax.random.PRNGKey(0)}
    with base_layer.JaxContext.new_context(hparams=base_layer.JaxContext.HParams(do_eval=True)):
        return model.apply(variables, *args, rngs=rngs, **options)


def _trace(model: Any, weights: Any, specs: Any) -> _Step | None:
    """Traces `decode`, and gives its first step."""
    found: list[_Step] = []

    def notice(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name == "extend_step" and not found:
            states = {name: layer.variables[name] for name in _STATES if name in layer.variables}
            found.append(_Step(layer.path, *jax.eval_shape(lambda: (states, (args, kwargs)))))
        return method(*args, **kwargs)

    shapes = jax.tree.map(lambda one: jax.ShapeDtypeStruct(one.full_shape, one.dtype), weights)
    decode = functools.partial(_apply, model, method=model.decode, mutable=True)
    with nn.intercept_methods(notice):
        jax.eval_shape(decode, shapes, _prompts(model, specs))
    return next(iter(found), None)


def _placed(job: Job, weights: Any, devices: Sequence[Any]) -> Any:
    """The weights' shapes, where Paxml puts them."""
    if job.mesh:
        mesh = job.arrange(devices)
        specs = base_layer.var_partition_specs(weights, mesh.devices.shape, mesh.axis_names)
    else:
        mesh, specs = Mesh(devices[:1], ("only",)), jax.tree.map(lambda _: PartitionSpec(), weights)

    def placed(weight: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(weight.full_shape, weight.dtype, sharding=sharding)

    return jax.tree.map(placed, weights, specs)


def _lowered(model: Any, step: _Step, weights: Any) -> Any:
    """The compiler places the cache, by the layers' annotations."""

    def extend(model: Any, args: Any, kwargs: Any) -> Any:
        return operator.attrgetter(".".join(step.path))(model).extend_step(*args, **kwargs)

    def under_path(state: Any) -> Any:
        return functools.reduce(lambda inner, name: {name: inner}, reversed(step.path), state)

    def run(cache: Any, others: Any, arguments: Any) -> Any:
        variables = {base_layer.DECODE_CACHE: cache, **others}
        mutable = [base_layer.DECODE_CACHE]
        return _apply(model, variables, *arguments, method=extend, mutable=mutable)

    states = {name: under_path(state) for name, state in step.states.items()}
    cache = states.pop(base_layer.DECODE_CACHE, {})
    return jax.jit(run, donate_argnums=0).lower(cache, {**weights, **states}, step.arguments)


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
