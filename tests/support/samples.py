"""Small configs, and data on which a wrong mask shows."""

import jax.numpy as jnp
import numpy as np
from praxis import layers, pax_fiddle, py_utils
from praxis.layers import attentions

from tests.support.parity import Pair, noise

BATCH, LENGTH, WIDTH, HEADS, VOCAB = 2, 48, 32, 4, 40
# Also the size of per_dim_scale. Of fewer numbers, stock's error is too often small by luck.
HEAD_DIM = 32


def ids(*rows):
    """Returns `[B,T]` segment ids. Each row is given as a list of `(id, length)` runs."""
    return np.stack([np.repeat(*zip(*row, strict=True)) for row in rows]).astype(np.int32)


SEGMENTS = {
    "one document": ids([(1, 48)], [(1, 48)]),
    "right padded": ids([(1, 31), (0, 17)], [(1, 48)]),
    "left padded": ids([(0, 13), (1, 35)], [(0, 47), (1, 1)]),
    "packed": ids([(1, 9), (2, 1), (3, 26), (0, 12)], [(1, 30), (2, 18)]),
    "ids in any order": ids([(7, 20), (-3, 8), (2, 20)], [(5, 3), (4, 45)]),
    "a row of padding": ids([(0, 48)], [(1, 24), (2, 24)]),
    "padded on both sides": ids([(0, 5), (1, 30), (0, 13)], [(1, 40), (0, 8)]),
    "more documents than slots": ids(
        [(i + 1, 2) for i in range(24)], [(1, 35), *((i, 1) for i in range(2, 15))]
    ),
}
PACKED = SEGMENTS["packed"]


def positions(segment_ids):
    """Returns each token's position within its run of equal ids."""
    index = np.arange(segment_ids.shape[1])
    starts = np.diff(segment_ids, prepend=segment_ids[:, :1] - 1) != 0
    return (index - np.maximum.accumulate(np.where(starts, index, 0), axis=1)).astype(np.int32)


def additive(allowed):
    """Turns booleans into a mask as Praxis has it: 0 if allowed, and otherwise very negative."""
    return np.where(allowed, 0, py_utils.get_large_negative_number(jnp.float32)).astype(np.float32)


def packed_mask(segment_ids=PACKED):
    """Returns Praxis's causal mask for these segment ids."""
    return attentions.causal_segment_mask(jnp.asarray(segment_ids))


def attention(cls=layers.DotProductAttention, **fields):
    """Returns the config of a small attention layer."""
    sizes = {"input_dim": WIDTH, "hidden_dim": WIDTH, "num_heads": HEADS, "dim_per_head": HEAD_DIM}
    # A key bias's gradient is 0 but for rounding, so it would compare noise with noise.
    return pax_fiddle.Config(cls, name="attention", **(sizes | {"use_bias": False} | fields))


def call_attention(apply, inputs, mask):
    """Calls an attention layer for a `Pair`, on the inputs that `sequences` gives."""
    query, source = inputs[0], inputs[-1]
    # Positions that restart tell a bias or rotation by position from one by index.
    q_pos, kv_pos = (jnp.tile(jnp.arange(x.shape[1]) % 29, (len(x), 1)) for x in (query, source))
    return apply(query, source, source, mask, q_pos, kv_pos)[0]


def attention_pair(cls=layers.DotProductAttention, *, do_eval=False, jit=False, **fields):
    """Returns the `Pair` of a small attention layer."""
    return Pair(attention(cls, **fields), call_attention, do_eval=do_eval, jit=jit)


def sequences(*lengths, batch=BATCH):
    """Returns inputs for self attention from one length, or for cross attention from two."""
    return [noise(50 + i, batch, size, WIDTH) for i, size in enumerate(lengths or [LENGTH])]


def stack(kind="plain", *, atten=None, policy=None, **fields):
    """Returns the config of a small stack: "plain", "repeated", "pipelined" or "circular".

    `atten` is its attention's config, and `policy` is its remat policy.
    """
    block = pax_fiddle.Config(
        layers.StackedTransformer,
        num_layers=1,
        model_dims=WIDTH,
        hidden_dims=WIDTH,
        num_heads=HEADS,
        dim_per_head=HEAD_DIM,
    ).set(**fields)
    # A kink in the activation would turn a rounding error into a large one.
    block.transformer_layer_params_tpl.tr_fflayer_tpl.activation_tpl = pax_fiddle.Config(
        layers.GELU
    )
    atten = atten or pax_fiddle.Config(layers.DotProductAttention)
    block.transformer_layer_params_tpl.tr_atten_tpl = atten.clone().set(use_bias=False)
    remat = {"checkpoint_policy": policy} if policy else {}
    if kind == "repeated":
        return pax_fiddle.Config(layers.StackedTransformerRepeated, block=block, x_times=2, **remat)
    if kind in ("pipelined", "circular"):
        return pax_fiddle.Config(
            layers.PipelinedTransformer,
            pipeline_stage=block,
            num_pipeline_stages=2,
            num_pipeline_microbatches=2,
            circular_repeat=2 if kind == "circular" else 1,
            pipeline_broadcast_inputs=kind == "circular",
            **remat,
        )
    return block.set(remat=True, **remat) if policy else block


def language_model(stack_config=None, **fields):
    """Returns the config of a small language model on packed rows, which computes no loss."""
    defaults = {
        "model_dims": WIDTH,
        "vocab_size": VOCAB,
        "packed_input": True,
        "skip_compute_loss": True,
    }
    return pax_fiddle.Config(
        layers.TransformerLm,
        name="lm",
        stacked_transformer_tpl=stack_config or stack(),
        **(defaults | fields),
    )


def tokens(like):
    """Returns random token ids in the shape of an array."""
    return np.random.default_rng(3).integers(VOCAB, size=like.shape, dtype=np.int32)


def paddings(segment_ids):
    """Returns 1 where the id is 0. It is bfloat16, since Praxis lets it widen a layer's output."""
    return (segment_ids == 0).astype(jnp.bfloat16)


def call_language_model(apply, _, segment_ids, follows=None):
    """Calls a language model for a `Pair`. `follows` is 0 in a prefix, and 1 after it."""
    return apply(
        tokens(segment_ids),
        paddings(segment_ids),
        segment_ids=segment_ids,
        segment_pos=jnp.broadcast_to(jnp.arange(segment_ids.shape[1]), segment_ids.shape),
        causal_attention_mask=follows,
    )


def encoder_decoder(kind="plain", **fields):
    """Returns the config of a small encoder-decoder, with two stacks of this kind."""
    sizes = {"model_dims": fields.get("model_dims", WIDTH)}
    # Unscaled, the tokens would be drowned by what all positions share. On such keys the gradient
    # of any flash attention rounds several times as much in 16 bits as stock's does.
    embedding = pax_fiddle.Config(
        layers.SharedEmbeddingSoftmax, num_classes=VOCAB, scale_sqrt_depth=True
    )
    return pax_fiddle.Config(
        layers.TransformerEncoderDecoder,
        name="seq2seq",
        packed_input=True,
        encoder_stacked_transformer_tpl=stack(kind, **fields),
        decoder_stacked_transformer_tpl=stack(
            kind, mask_self_attention=True, use_cross_attention=True, **fields
        ),
        softmax_tpl=embedding,
        **sizes,
    )


def call_encoder_decoder(apply, _, source_ids, target_ids):
    """Calls an encoder-decoder for a `Pair`, and returns its logits."""

    def side(name, segment_ids):
        index = jnp.broadcast_to(jnp.arange(segment_ids.shape[1]), segment_ids.shape)
        return {f"{name}_segment_ids": segment_ids, f"{name}_segment_pos": index}

    source, target = ((tokens(x), paddings(x)) for x in (source_ids, target_ids))
    return apply(*source, *target, **side("input", source_ids), **side("target", target_ids)).logits


def sharded(lm, sizes):
    """Gives a language model Praxis's own annotations, on the axes stage, data, seq and mdl."""
    lm = layers.TransformerLm.set_sharding_params_v1(
        lm,
        replica_axis=None,
        batch_axes="data",
        data_axis="data",
        seq_axis="seq",
        mdl_axis="mdl",
        ici_mesh_shape=list(sizes.values()),
        mesh_axis_names=list(sizes),
        training_optimized=True,
    )
    if lm.stacked_transformer_tpl.cls is layers.PipelinedTransformer:
        lm.stacked_transformer_tpl.weight_split_dims_mapping.stages = ["stage"]
    return lm
