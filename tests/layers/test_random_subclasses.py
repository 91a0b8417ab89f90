"""Seeded random subclasses, which read, edit or hand on the mask, the bias and the probabilities.

Each must give stock's result, and run as often as it does on stock. Unless it computes with one of
those arrays, its step must hold no T×S array.
"""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import layers, pax_fiddle
from praxis.layers import attentions, conformers, grouped_query_attention, multi_query_attention

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.layers import linearity
from tests.support import samples, subclasses
from tests.support.backends import only
from tests.support.parity import Pair, assert_matches

HIDDEN = samples.additive(False)


def window(array):
    """Returns a mask in the array's shape, which hides the keys over five places back."""
    ahead = jnp.arange(array.shape[-1]) - jnp.arange(array.shape[-2])[:, None]
    return jnp.broadcast_to(jnp.where(ahead < -5, HIDDEN, 0), array.shape)


def summary(array):
    """Returns a number that changes if the array's values move, and is finite for a mask."""
    return jnp.mean(jnp.tanh(array) * jnp.cos(jnp.arange(array.shape[-1]))) * 20


# Each way takes an array, and returns what to pass on and a number that reaches the output.
HANDS_ON = {
    "untouched": lambda x: (x, 0),
    "looks at the shape": lambda x: (x, x.ndim / 8 + x.dtype.itemsize / 16),
    "tests the type": lambda x: (x, isinstance(x, jax.Array) / 2),
    "counts the leaves": lambda x: (x, len(jax.tree.leaves(x)) / 2),
    "through a tree": lambda x: (jax.tree.map(lambda leaf: leaf, {"x": [x]})["x"][0], 0),
    "computes and drops": lambda x: ((2 * x, x)[1], 0),
}
READS = {
    "reads": lambda x: (x, summary(x)),
    "reads if not None": lambda x: (x, 0 if x is None else summary(x)),
    "reads the leaves": lambda x: (x, sum(map(summary, jax.tree.leaves(x)))),
    "through jit": lambda x: jax.jit(lambda y: (y, summary(y)))(x),
}
EDITS_A_MASK = {
    "if an array": lambda x: (jnp.minimum(x, window(x)) if isinstance(x, jax.Array) else x, 0),
    "by tree.map": lambda x: (jax.tree.map(lambda y: jnp.minimum(y, window(y)), x), 0),
    "by jax.lax": lambda x: (jax.lax.min(x, jax.lax.rev(x, (0,))), 0),
    "by at": lambda x: (x.at[..., 1].set(HIDDEN), 0),
    "by a slice": lambda x: (x[:1], 0),
}
EDITS_A_BIAS = {
    "if an array": lambda x: (x + window(x) / -HIDDEN if isinstance(x, jax.Array) else x, 0),
    "by tree.map": lambda x: (jax.tree.map(jnp.square, x), 0),
    "by jax.lax": lambda x: (jax.lax.rev(x, (3,)), 0),
    "by an operator": lambda x: (3 * x, 0),
}
EDITS = {"mask": EDITS_A_MASK, "bias": EDITS_A_BIAS, "probabilities": {}}

MULTI_QUERY = multi_query_attention.MultiQueryDotProductAttention
ATTENTIONS = {
    "plain": (layers.DotProductAttention, {}),
    "lazy prefix": (attentions.DotProductAttentionWithLPB, {}),
    "context": (conformers.DotProductAttentionWithContext, {"left_context": 9}),
    "local": (attentions.LocalSelfAttention, {"left_context": 9, "right_context": 0}),
    "multi-query": (MULTI_QUERY, {}),
    "two key heads": (MULTI_QUERY, {"num_kv_heads": 2}),
    "grouped": (grouped_query_attention.GroupedQueryAttention, {"num_kv_heads": 2}),
}
TAKES_A_BIAS = "plain", "lazy prefix", "context", "multi-query"
# Each place's method, and the position and name of its mask.
PLACES = {
    "stack": ("__call__", 2, "segment_mask"),
    "block": ("__call__", 2, "attention_mask"),
    "layer": ("__call__", 3, "atten_mask"),
    "_dot_atten": ("_dot_atten", 3, "atten_mask"),
}


@dataclasses.dataclass
class Case:
    """A language model, and the ways in which its subclasses use their arrays."""

    attention: str
    kind: str
    remat: bool
    bias: type | None
    as_mixin: bool  # Flax wraps no method of a base that is not a module
    ways: dict[tuple[str, str], str]  # by place and array

    @classmethod
    def from_seed(cls, seed):
        random = np.random.default_rng(seed)

        def pick(options):
            return list(options)[random.integers(len(options))]

        attention, kind = pick(ATTENTIONS), pick(["plain", "plain", "repeated", "pipelined"])
        if (attention, kind) == ("grouped", "pipelined"):  # stock Praxis fails on this pair
            kind = "repeated"
        bias = pick([None, layers.RelativeBias, subclasses.Alibi])
        bias = bias if attention in TAKES_A_BIAS else None
        uses = [(place, "mask") for place in PLACES]
        uses += [(place, "probabilities") for place in PLACES if place != "stack"]
        if bias:
            uses += [("_dot_atten", "bias")] * 3
        # Praxis's pipeline insists on its own stack, and the grouped layer has no `_dot_atten`.
        absent = {"stack": kind == "pipelined", "_dot_atten": attention == "grouped"}
        uses = [use for use in uses if not absent.get(use[0])]
        ways = {use: pick(HANDS_ON) for use in (pick(uses) for _ in range(3))}
        if seed % 2:
            ways |= {use: pick(READS | EDITS[use[1]]) for use in (pick(uses), pick(uses))}
        return cls(attention, kind, pick([False, True]), bias, pick([False, True]), ways)

    def config(self, runs):
        """Returns the model's config. Its overrides count their calls in `runs`."""
        atten, fields = ATTENTIONS[self.attention]
        if self.attention != "grouped" and self.as_mixin:
            atten = counting_scale_query(atten, runs)
        for place in ("_dot_atten", "layer"):
            atten = self._subclass(atten, place, runs)
        return subclasses.model(
            stack=self._subclass(layers.StackedTransformer, "stack", runs),
            block=self._subclass(layers.Transformer, "block", runs),
            atten=pax_fiddle.Config(atten, **fields),
            kind=self.kind,
            bias=self.bias,
            policy=layers.AutodiffCheckpointType.SAVE_CONTEXT if self.remat else None,
        )

    def _subclass(self, base, place, runs):
        ways = {
            array: (HANDS_ON | READS | EDITS[array])[way]
            for (where, array), way in self.ways.items()
            if where == place
        }
        if not ways:
            return base
        method, mask_position, mask_name = PLACES[place]

        def override(layer, *args, **kwargs):
            runs[place] += 1
            args = list(args)
            total = 0
            for array, position in (("mask", mask_position), ("bias", 4)):
                if array in ways:
                    holder, at = (args, position) if position < len(args) else (kwargs, mask_name)
                    holder[at], number = ways[array](holder[at])
                    total += number
            result = getattr(super(owner, layer), method)(*args, **kwargs)
            if place == "stack":
                return result + total * jnp.sin(result)
            out, probabilities = result
            if "probabilities" in ways:
                of_attention = probabilities.self_atten if place == "block" else probabilities
                total += ways["probabilities"](of_attention)[1]
            return out + total * jnp.sin(out), probabilities

        owner = type("Generated", () if self.as_mixin else (base,), {method: override})
        return type("Mixed", (owner, base), {}) if self.as_mixin else owner


def counting_scale_query(base, runs):
    class Counts(base):
        def _scale_query(self, query):
            runs["_scale_query"] += 1
            return super()._scale_query(query)

    return Counts


# Each of these sees through an object that only imitates an array.
TELLING_USES = {
    "isinstance": (
        "plain",
        {("block", "mask"): "if an array", ("_dot_atten", "bias"): "if an array"},
    ),
    "is not None": ("two key heads", {("_dot_atten", "probabilities"): "reads if not None"}),
    "tree.leaves": ("plain", {("block", "probabilities"): "reads the leaves"}),
}


@only("blockwise")
@pytest.mark.parametrize("name", TELLING_USES)
@pytest.mark.long(but=["isinstance"])
def test_code_that_inspects_an_array_matches_stock(backend, name):
    attention, ways = TELLING_USES[name]
    bias = layers.RelativeBias if attention in TAKES_A_BIAS else None
    check(backend, Case(attention, "plain", remat=False, bias=bias, as_mixin=False, ways=ways))


@only("blockwise")
@pytest.mark.long(but=["seed 2."])
@pytest.mark.parametrize("seed", range(24), ids="seed {}.".format)
def test_a_generated_subclass_matches_stock(backend, seed):
    check(backend, Case.from_seed(seed))


def check(backend, case):
    runs = collections.Counter()
    print(case)
    config = case.config(runs)
    pair = Pair(config, samples.call_language_model)
    results = []
    counts = []
    ids = np.concatenate([samples.PACKED, samples.SEGMENTS["left padded"]])
    pair.variables((), ids)
    with selection.recording() as choices:
        for name in (backend.name, None):
            runs.clear()
            results.append(pair.run(name, backend.dtype, (), ids))
            counts.append(dict(runs))
    assert {choice.backend for choice in choices.values()} == {backend.name}
    assert_matches(*results)
    assert counts[0] == counts[1]

    with linearity.recording() as findings:
        step = subclasses.long_step(backend, config)
    is_linear = set(case.ways.values()) <= HANDS_ON.keys()
    assert is_linear == (not findings and not linearity.arrays_read(step))
    assert not is_linear or subclasses.SQUARE not in step.as_text()
