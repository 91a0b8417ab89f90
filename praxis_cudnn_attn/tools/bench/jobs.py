"""Turns a workload and a peer into a function to compile, and the arguments to run it on."""

from praxis_cudnn_attn import make_pax_importable

make_pax_importable()

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from praxis import base_layer, layers, pax_fiddle
from praxis.layers import attentions

from praxis_cudnn_attn.pax import fuse_attention
from praxis_cudnn_attn.tools.bench import decoding, peers
from praxis_cudnn_attn.tools.bench.workloads import Workload

_AXES = ("data", "seq", "mdl")
_WEIGHT_SCALE = 0.02


@dataclasses.dataclass(frozen=True)
class Job:
    """A function to measure, with its arguments and their shardings.

    Attributes:
      function: Takes `(state, data)`. Returns the next state, and the arrays that are checked
        against the reference. Only a training step has a state, and the others have None.
      create: Makes `(state, data)`, with the same numbers for every peer.
      specs: The `PartitionSpec`s of `(state, data)`, as a prefix of that tree.
      mesh: The devices to run on.
    """

    function: Callable[[Any, Any], tuple[Any, Any]]
    create: Callable[[], tuple[Any, Any]]
    specs: Any
    mesh: Mesh

    def lower(self) -> jax.stages.Lowered:
        """Lowers the function from its arguments' shapes. The state is donated."""

        def with_sharding(array: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        with self.mesh, base_layer.JaxContext.new_context():
            shardings = self._shardings()
            state_shardings, _ = shardings
            shapes = jax.tree.map(with_sharding, jax.eval_shape(self.create), shardings)
            jitted = jax.jit(self.function, donate_argnums=0, out_shardings=(state_shardings, None))
            return jitted.lower(*shapes)

    def arguments(self) -> tuple[Any, Any]:
        """Creates the state and the data, and puts them on the devices."""
        arguments: tuple[Any, Any] = jax.device_put(self.create(), self._shardings())
        return arguments

    def _shardings(self) -> Any:
        """Returns a sharding for each array of the state and the data."""
        prefix = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.specs)
        return jax.tree.broadcast(prefix, jax.eval_shape(self.create))


def build(workload: Workload, peer: str, devices: Sequence[Any]) -> Job:
    """Returns the job of one peer on a workload, on as many of the devices as that needs."""
    shape = workload.row_shards, workload.sequence_shards, workload.head_shards
    mesh = Mesh(np.reshape(devices[: workload.devices], shape), _AXES)
    with mesh, base_layer.JaxContext.new_context():
        if workload.scope in ("step", "longest"):
            return _training_step(workload, peer, mesh)
        if workload.scope == "generate":
            return _generation(workload, peer, mesh)
        if workload.scope == "decode":
            return _decoding_step(workload, peer, mesh)
        return _attention(workload, peer, mesh)


def _generation(workload: Workload, peer: str, mesh: Mesh) -> Job:
    """Returns the job of a small language model that generates from a prompt."""
    model = decoding.language_model(workload, peer)
    prompt = np.zeros((workload.batch, decoding.PROMPT_TOKENS), np.int32)
    paddings = np.zeros(prompt.shape)
    initial = jax.eval_shape(model.init, jax.random.key(0), prompt, paddings)
    variable_shapes = {"params": base_layer.maybe_unbox_value(initial["params"])}
    length = decoding.PROMPT_TOKENS + decoding.NEW_TOKENS
    tokens = _random_tokens(workload, (workload.batch, length))

    def run(state: None, data: Any) -> tuple[None, Array]:
        return state, decoding.generate(model, workload.tokens, *data)

    def create() -> tuple[None, Any]:
        return None, (_random(variable_shapes, _WEIGHT_SCALE), tokens)

    return Job(run, create, specs=(None, PartitionSpec()), mesh=mesh)


def _decoding_step(workload: Workload, peer: str, mesh: Mesh) -> Job:
    """Returns the job of attention alone, for one step on a cache."""
    step = decoding.step_function(workload, peer)
    query_shape = (workload.batch, workload.q_len, workload.heads, workload.head_dim)
    cache_shape = (workload.batch, workload.tokens, workload.kv_heads, workload.head_dim)
    shapes = (query_shape, cache_shape, cache_shape)

    def create() -> tuple[None, Any]:
        rows = _random([jax.ShapeDtypeStruct(shape, workload.dtype) for shape in shapes], 1.0)
        return None, (workload.cache_lengths(), decoding.step_arguments(workload, peer, rows))

    return Job(
        function=lambda state, data: (state, step(*data)),
        create=create,
        specs=(None, PartitionSpec()),
        mesh=mesh,
    )


def _attention(workload: Workload, peer: str, mesh: Mesh) -> Job:
    """Returns the job of one Praxis layer, or of its attention alone.

    Its data is `(variables, rows, ids)`. The rows are the inputs, followed by the output's
    gradient. The ids are the segment ids of the queries and of the keys.
    """
    dtype = jnp.float32 if peer == peers.REFERENCE else workload.dtype
    layer = _attention_layer(workload, peer, mesh, dtype)

    def call_layer(apply: Callable[..., Any], rows: list[Array], ids: list[Array]) -> Array:
        mask = _mask(workload, peer, *ids)
        if workload.scope == "layer":
            positions = [_positions(segment_ids) for segment_ids in ids]
            return apply(rows[0], rows[-1], rows[-1], mask, *positions)[0]
        query, key, value, *bias = rows
        return apply(query, key, value, mask, *bias, method=layer._dot_atten)[0]

    rows = [jax.ShapeDtypeStruct(shape, workload.dtype) for shape in _input_shapes(workload)]
    ids = [workload.segment_ids(workload.q_len), workload.segment_ids(workload.tokens)]
    variables = {}
    if workload.scope == "layer":
        # `call_layer` returns the first item of what it calls, so the variables go in a tuple.
        init = functools.partial(call_layer, lambda *args: (layer.init(jax.random.key(0), *args),))
        variables = base_layer.maybe_unbox_value(jax.eval_shape(init, rows, ids))

    def run(state: None, data: Any) -> tuple[None, Any]:
        variables, (*rows, d_out), ids = data

        def forward(variables: Any, rows: list[Array]) -> Array:
            rows = [array.astype(dtype) for array in rows]
            return call_layer(functools.partial(layer.apply, variables), rows, ids)

        if workload.scope == "forward":
            return state, forward(variables, rows)
        out, pull_back = jax.vjp(forward, variables, rows)
        return state, (out, pull_back(d_out.astype(out.dtype)))

    def create() -> tuple[None, Any]:
        d_out = rows[0]  # it has the queries' shape
        return None, (_random(variables, _WEIGHT_SCALE), _random([*rows, d_out], 1.0), ids)

    by_token = PartitionSpec(*_AXES[:2])
    return Job(run, create, specs=(None, (PartitionSpec(), by_token, by_token)), mesh=mesh)


def _attention_layer(workload: Workload, peer: str, mesh: Mesh, dtype: Any) -> Any:
    width = workload.heads * workload.head_dim
    config = peers.template(peer, workload).set(
        name="attention",
        input_dim=width,
        hidden_dim=width,
        num_heads=workload.heads,
        fprop_dtype=dtype,
    )
    if config.relative_bias_tpl:
        config.relative_bias_tpl.num_heads = workload.heads
    if mesh.size > 1:
        config.set(ici_mesh_shape=list(mesh.axis_sizes), mesh_axis_names=_AXES)
        config.activation_split_dims_mapping.set(blnh=[*_AXES, None], bld=[*_AXES])
    return base_layer.instantiate(config)


def _input_shapes(workload: Workload) -> list[tuple[int, ...]]:
    """Returns the shapes of a layer's inputs, or else of the queries, keys, values and any bias."""
    batch, heads, q_len, kv_len = workload.batch, workload.heads, workload.q_len, workload.tokens
    if workload.scope == "layer":
        lengths = [q_len, kv_len] if workload.pattern == "cross" else [q_len]
        return [(batch, length, heads * workload.head_dim) for length in lengths]
    shapes: list[tuple[int, ...]] = [
        (batch, length, heads, workload.head_dim) for length in (q_len, kv_len, kv_len)
    ]
    if workload.pattern == "bias":
        shapes.append((1, heads, q_len, kv_len))
    return shapes


def _mask(workload: Workload, peer: str, q_ids: Array, kv_ids: Array) -> Any:
    """Returns the workload's mask, as a `Mask` if the peer takes one, or else as Praxis's array."""
    if peers.takes_structure(peer):
        return workload.mask(q_ids, kv_ids)
    if workload.pattern == "cross":
        return attentions.segment_mask(q_ids, kv_ids)
    return attentions.causal_segment_mask(q_ids)


def _positions(segment_ids: Array) -> Array:
    """Returns each token's position in its row."""
    return jnp.broadcast_to(jnp.arange(segment_ids.shape[1]), segment_ids.shape)


def _training_step(workload: Workload, peer: str, mesh: Mesh) -> Job:
    """Returns the job of a language model's training step, with Adam."""
    model = base_layer.instantiate(_language_model(workload, peer, mesh))
    optimizer = optax.adam(1e-4)
    ids = workload.segment_ids(workload.tokens)
    tokens = _random_tokens(workload, ids.shape)

    def inputs(tokens: Array, ids: Array) -> dict[str, Any]:
        weights = (ids > 0).astype(jnp.float32)
        labels = base_layer.NestedMap(class_ids=jnp.roll(tokens, -1, axis=1), class_weights=weights)
        positions = _positions(ids)
        return {
            "inputs": tokens,
            "paddings": (ids == 0).astype(workload.dtype),
            "labels": labels,
            "segment_ids": ids,
            "segment_pos": positions,
        }

    def step(state: Any, batch: Any) -> tuple[Any, Any]:
        variables, moments = state

        def loss_of(variables: Any) -> Array:
            return model.apply(variables, **inputs(*batch)).avg_xent

        loss, grads = jax.value_and_grad(loss_of)(variables)
        updates, moments = optimizer.update(grads, moments)
        # The loss hardly feels a wrong mask. The gradient of a value projection does.
        layer = grads["params"]["transformer"]["repeat"]["sub"]["x_layers_0"]
        probe = layer["self_attention"]["value"]["w"][-1, :, 0]
        return (optax.apply_updates(variables, updates), moments), (loss, probe)

    metadata = model.abstract_init_with_metadata(**jax.eval_shape(inputs, tokens, ids))
    shapes = jax.tree.map(
        lambda weight: jax.ShapeDtypeStruct(weight.full_shape, weight.dtype), metadata
    )
    specs = base_layer.var_partition_specs(metadata, list(mesh.axis_sizes), _AXES)
    moment_specs = optax.ScaleByAdamState(PartitionSpec(), specs, specs), optax.EmptyState()

    def create() -> tuple[Any, Any]:
        variables = _random(shapes, _WEIGHT_SCALE)
        return (variables, optimizer.init(variables)), (tokens, ids)

    by_token = PartitionSpec(*_AXES[:2])
    return Job(step, create, specs=((specs, moment_specs), by_token), mesh=mesh)


def _language_model(workload: Workload, peer: str, mesh: Mesh) -> Any:
    """Returns the config of a scanned model, with Pax's default remat and with sharded weights.

    A workload's default sizes are those of GPT-3 XL.
    """
    width = workload.heads * workload.head_dim
    block = pax_fiddle.Config(
        layers.StackedTransformer, num_layers=1, hidden_dims=4 * width, num_heads=workload.heads
    )
    block.transformer_layer_params_tpl.tr_atten_tpl = peers.template(peer, workload)
    block.transformer_layer_params_tpl.tr_fflayer_tpl.activation_tpl.cls = layers.GELU
    config = pax_fiddle.Config(
        layers.TransformerLm,
        name="lm",
        model_dims=width,
        vocab_size=workload.vocab,
        packed_input=True,
        fprop_dtype=workload.dtype,
        stacked_transformer_tpl=pax_fiddle.Config(
            layers.StackedTransformerRepeated, block=block, x_times=workload.layers
        ),
    )
    config.softmax_tpl.scale_sqrt_depth = True
    config = layers.TransformerLm.set_sharding_params_v1(
        config,
        replica_axis=None,
        batch_axes="data",
        data_axis="data",
        seq_axis="seq",
        mdl_axis="mdl",
        ici_mesh_shape=list(mesh.axis_sizes),
        mesh_axis_names=_AXES,
        training_optimized=True,
    )
    return fuse_attention(config) if peers.takes_structure(peer) else config


def _random_tokens(workload: Workload, shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(0).integers(workload.vocab, size=shape, dtype=np.int32)


def _random(shapes: Any, scale: float) -> Any:
    """Draws a tree of normal arrays with these shapes and dtypes, the same at every call."""
    leaves, tree = jax.tree.flatten(shapes)
    arrays = (
        scale * jax.random.normal(jax.random.key(seed), leaf.shape, leaf.dtype)
        for seed, leaf in enumerate(leaves)
    )
    return jax.tree.unflatten(tree, arrays)
