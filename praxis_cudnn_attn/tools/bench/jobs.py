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
    """`function(state, data)` returns the next state, and the arrays by which it is checked."""

    function: Callable[[Any, Any], tuple[Any, Any]]
    create: Callable[[], tuple[Any, Any]]  # the same numbers for every peer
    specs: Any  # a prefix of what `create` returns
    mesh: Mesh

    def lower(self) -> jax.stages.Lowered:
        with self.mesh, base_layer.JaxContext.new_context():
            state, _ = shardings = self._shardings()
            shapes = jax.tree.map(
                lambda array, where: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where),
                jax.eval_shape(self.create),
                shardings,
            )
            jitted = jax.jit(self.function, donate_argnums=0, out_shardings=(state, None))
            return jitted.lower(*shapes)

    def arguments(self) -> tuple[Any, Any]:
        created: tuple[Any, Any] = jax.device_put(self.create(), self._shardings())
        return created

    def _shardings(self) -> Any:
        placed = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.specs)
        return jax.tree.broadcast(placed, jax.eval_shape(self.create))


def build(workload: Workload, peer: str, devices: Sequence[Any]) -> Job:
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
    model, shape = decoding.language_model(workload, peer), (workload.batch, decoding.PROMPT)
    initial = jax.eval_shape(
        model.init, jax.random.key(0), np.zeros(shape, np.int32), np.zeros(shape)
    )
    shapes = {"params": base_layer.maybe_unbox_value(initial["params"])}
    length = decoding.PROMPT + decoding.NEW_TOKENS
    tokens = np.random.default_rng(0).integers(
        workload.vocab, size=(workload.batch, length), dtype=np.int32
    )

    def run(state: None, data: Any) -> tuple[None, Array]:
        return state, decoding.generate(model, workload.tokens, *data)

    return Job(
        run, lambda: (None, (_random(shapes, _WEIGHT_SCALE), tokens)), (None, PartitionSpec()), mesh
    )


def _decoding_step(workload: Workload, peer: str, mesh: Mesh) -> Job:
    batch, size, step = workload.batch, workload.head_dim, decoding.step(workload, peer)
    cache = batch, workload.tokens, workload.kv_heads, size
    shapes = (batch, workload.q_len, workload.heads, size), cache, cache

    def create() -> tuple[None, Any]:
        rows = _random([jax.ShapeDtypeStruct(shape, workload.dtype) for shape in shapes], 1.0)
        return None, (workload.cache_lengths(), decoding.arguments(workload, peer, rows))

    return Job(lambda state, data: (state, step(*data)), create, (None, PartitionSpec()), mesh)


def _attention(workload: Workload, peer: str, mesh: Mesh) -> Job:
    batch, heads, q_len, kv_len = workload.batch, workload.heads, workload.q_len, workload.tokens
    width, cross = heads * workload.head_dim, workload.pattern == "cross"
    dtype = jnp.float32 if peer == peers.REFERENCE else workload.dtype
    config = peers.template(peer, workload).set(
        name="attention", input_dim=width, hidden_dim=width, num_heads=heads, fprop_dtype=dtype
    )
    if config.relative_bias_tpl:
        config.relative_bias_tpl.num_heads = heads
    if mesh.size > 1:
        config.set(ici_mesh_shape=list(mesh.axis_sizes), mesh_axis_names=_AXES)
        config.activation_split_dims_mapping.set(blnh=[*_AXES, None], bld=[*_AXES])
    layer = base_layer.instantiate(config)

    def mask_of(q_ids: Array, kv_ids: Array) -> Any:
        if peers.takes_structure(peer):
            return workload.mask(q_ids, kv_ids)
        return (
            attentions.segment_mask(q_ids, kv_ids)
            if cross
            else attentions.causal_segment_mask(q_ids)
        )

    def with_projections(apply: Callable[..., Any], rows: list[Array], ids: list[Array]) -> Array:
        positions = (jnp.broadcast_to(jnp.arange(one.shape[1]), one.shape) for one in ids)
        return apply(rows[0], rows[-1], rows[-1], mask_of(*ids), *positions)[0]

    def alone(apply: Callable[..., Any], rows: list[Array], ids: list[Array]) -> Array:
        return apply(*rows[:3], mask_of(*ids), *rows[3:], method=layer._dot_atten)[0]

    shapes: list[tuple[int, ...]]
    if workload.scope == "layer":
        call, shapes = with_projections, [(batch, size, width) for size in (q_len, kv_len)]
        shapes = shapes[: 1 + cross]
    else:
        call, shapes = (
            alone,
            [(batch, n, heads, workload.head_dim) for n in (q_len, kv_len, kv_len)],
        )
        shapes += [(1, heads, q_len, kv_len)] * (workload.pattern == "bias")
    rows = [jax.ShapeDtypeStruct(shape, workload.dtype) for shape in shapes]
    ids = [workload.segment_ids(size) for size in (q_len, kv_len)]
    variables = {}
    if workload.scope == "layer":
        initial = functools.partial(call, lambda *args: (layer.init(jax.random.key(0), *args),))
        variables = base_layer.maybe_unbox_value(jax.eval_shape(initial, rows, ids))

    def run(state: None, data: Any) -> tuple[None, Any]:
        variables, (*rows, d_out), ids = data

        def forward(variables: Any, rows: list[Array]) -> Array:
            rows = [one.astype(dtype) for one in rows]
            return call(functools.partial(layer.apply, variables), rows, ids)

        if workload.scope == "forward":
            return state, forward(variables, rows)
        out, pull_back = jax.vjp(forward, variables, rows)
        return state, (out, pull_back(d_out.astype(out.dtype)))

    def create() -> tuple[None, Any]:
        return None, (_random(variables, _WEIGHT_SCALE), _random([*rows, rows[0]], 1.0), ids)

    by_token = PartitionSpec(*_AXES[:2])
    return Job(run, create, (None, (PartitionSpec(), by_token, by_token)), mesh)


def _training_step(workload: Workload, peer: str, mesh: Mesh) -> Job:
    model = base_layer.instantiate(_language_model(workload, peer, mesh))
    optimizer = optax.adam(1e-4)
    ids = workload.segment_ids(workload.tokens)
    tokens = np.random.default_rng(0).integers(workload.vocab, size=ids.shape, dtype=np.int32)

    def inputs(tokens: Array, ids: Array) -> dict[str, Any]:
        weights = (ids > 0).astype(jnp.float32)
        labels = base_layer.NestedMap(class_ids=jnp.roll(tokens, -1, axis=1), class_weights=weights)
        positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
        return {
            "inputs": tokens,
            "paddings": (ids == 0).astype(workload.dtype),
            "labels": labels,
            "segment_ids": ids,
            "segment_pos": positions,
        }

    def step(state: Any, batch: Any) -> tuple[Any, Any]:
        variables, moments = state
        loss, grads = jax.value_and_grad(lambda v: model.apply(v, **inputs(*batch)).avg_xent)(
            variables
        )
        updates, moments = optimizer.update(grads, moments)
        # The loss hardly feels a wrong mask. The gradient of a value projection does.
        layer = grads["params"]["transformer"]["repeat"]["sub"]["x_layers_0"]
        probe = layer["self_attention"]["value"]["w"][-1, :, 0]
        return (optax.apply_updates(variables, updates), moments), (loss, probe)

    metadata = model.abstract_init_with_metadata(**jax.eval_shape(inputs, tokens, ids))
    shapes = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.full_shape, w.dtype), metadata)
    specs = base_layer.var_partition_specs(metadata, list(mesh.axis_sizes), _AXES)
    moment_specs = optax.ScaleByAdamState(PartitionSpec(), specs, specs), optax.EmptyState()

    def create() -> tuple[Any, Any]:
        variables = _random(shapes, _WEIGHT_SCALE)
        return (variables, optimizer.init(variables)), (tokens, ids)

    return Job(step, create, ((specs, moment_specs), PartitionSpec(*_AXES[:2])), mesh)


def _language_model(workload: Workload, peer: str, mesh: Mesh) -> Any:
    """GPT-3 XL's sizes, scanned with Pax's default remat, with weights sharded over the mesh."""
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


def _random(shapes: Any, scale: float) -> Any:
    leaves, tree = jax.tree.flatten(shapes)
    arrays = (
        scale * jax.random.normal(jax.random.key(seed), leaf.shape, leaf.dtype)
        for seed, leaf in enumerate(leaves)
    )
    return jax.tree.unflatten(tree, arrays)
