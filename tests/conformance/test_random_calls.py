"""Seeded random cases. Each seed makes one program, which runs on several draws of data."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import layers, pax_fiddle
from praxis.layers import attentions, conformers, grouped_query_attention, multi_query_attention

from praxis_cudnn_attn import CudnnDotProductAttention, DistanceBias, Mask, dot_product_attention
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.types import Problem
from praxis_cudnn_attn.layers import praxis_masks
from praxis_cudnn_attn.layers.praxis_masks import LayerMask
from tests.support import backends, meshes, plain, samples
from tests.support.parity import assert_matches, errors, noise, with_gradients

DRAWS = 5
LENGTHS = (1, 2, 7, 16, 24, 33, 64, 72, 131)
BACKENDS = [
    *backends.variants(),
    *backends.ON_REQUEST,
    backends.Backend("cudnn", jnp.bfloat16, "b200"),
    backends.Backend("cudnn", jnp.float16, "h100"),
    backends.Backend("triton", jnp.float16, "a100"),
    backends.Backend("auto", jnp.bfloat16, "a100"),
]

# The backward pass starts from the rounded output, which shows in a gradient whose few terms nearly
# cancel: see docs/training.md. Float32 code is about as far off on these seeds if its saved output
# alone is rounded.
ROUNDED_OUTPUT_SHOWS = {22, 37}
DOCUMENTED_FACTOR = 25  # times the rounding error


class Random:
    """A seeded source of choices and of a mask's arrays."""

    def __init__(self, *seed):
        self.numpy = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.numpy.integers(len(options))]

    def chance(self, share):
        return bool(self.numpy.random() < share)

    def ids(self, batch, size):
        rate = self.pick(0, 0.05, 0.2, 0.6)
        ids = np.cumsum(self.numpy.random((batch, size)) < rate, axis=1, dtype=np.int32)
        return ids % 3 if self.chance(0.2) else ids

    def flags(self, batch, size):
        """Returns booleans that are True at the end of each row, at its start, or anywhere."""
        place = np.arange(size)
        edge = self.numpy.integers(size + 1, size=(batch, 1))
        return self.pick(place >= edge, place < edge // 2, self.numpy.random((batch, size)) < 0.2)


class Case:
    """The sizes and options that a seed picks. They are fixed when the program is traced."""

    def __init__(self, seed):
        self.seed = seed
        random = Random(seed)
        self.backend = random.pick(*BACKENDS)
        self.through_layer = random.chance(0.35)
        self.batch, self.q_len = random.pick(1, 2, 3), random.pick(*LENGTHS)
        self.kv_len = random.pick(*LENGTHS) if random.chance(0.3) else self.q_len
        self.heads, self.kv_heads = random.pick((1, 1), (2, 2), (4, 2), (3, 1), (4, 4))
        self.head_dim = random.pick(8, 12, 16)
        self.causal = random.chance(0.6)
        self.window = random.pick((0, 0), (3, 0), (9, 0), (2, 5)) if random.chance(0.25) else None
        shares = {"segment_ids": 0.6, "q_padding": 0.2, "kv_padding": 0.3, "prefix": 0.15}
        shares |= {"dense": 0.1, "q_offset": 0.05}
        self.fields = [name for name, share in shares.items() if random.chance(share)]
        self.bias = random.chance(0.2)
        capped = self.backend.name != "cudnn" and random.chance(0.4)  # see test_combinations.py
        self.options = {
            "logit_cap": 3.0 if capped else None,
            "extra_logit": random.pick(None, None, None, 0.0, 2.0),
            "zero_fully_masked": random.chance(0.3),
        }
        self.transform = random.pick(None, None, "remat", "vmap", "mesh", "mesh")
        shards = next(n for n in (4, 2, 1) if self.q_len % n == self.kv_len % n == 0)
        self.mesh = {"seq": shards, random.pick("data", "model"): 2}
        # Only for the plain function.
        self.value_dim = random.pick(self.head_dim, self.head_dim, 8, 24)
        self.by_distance = self.bias and random.chance(0.5)
        self.sinks = self.options["extra_logit"] is not None and random.chance(0.5)
        self.traced_scale = random.chance(0.2)

    def use_a_real_gpu_if_asked(self, config):
        """With `--gpu`, the real card takes the place of the emulated chip."""
        if config.getoption("gpu"):
            self.backend = backends.Backend(self.backend.name, self.backend.dtype)

    def mask(self, draw):
        """Returns the mask for one draw of the data."""
        random = Random(self.seed, draw)
        batch = self.batch
        q_len = self.q_len
        kv_len = self.kv_len
        data = {
            "segment_ids": random.ids(batch, q_len),
            "q_padding": random.flags(batch, q_len),
            "kv_padding": random.flags(batch, kv_len),
            "prefix": random.flags(batch, kv_len),
            "dense": random.numpy.random((batch, 1, q_len, kv_len)) < random.pick(0.1, 0.8, 1),
            "q_offset": random.numpy.integers(kv_len, size=batch, dtype=np.int32),
        }
        data = {name: data[name] for name in self.fields}
        if "segment_ids" in data and q_len != kv_len:
            data["kv_segment_ids"] = random.ids(batch, kv_len)
        return Mask(causal=self.causal, window=self.window, **data)

    def allowed(self, draw):
        return plain.allowed_by(self.mask(draw), self.batch, self.q_len, self.kv_len)

    def compare(self, got, reference, stock):
        if not any(map(np.any, jax.tree.leaves(reference))):  # the draw hides everything
            assert not any(map(np.any, jax.tree.leaves(got)))
            return
        # Of a few numbers, stock's can be exact by luck, so two roundings are always allowed.
        rounding = float(jnp.finfo(self.backend.dtype).eps)
        if self.seed not in ROUNDED_OUTPUT_SHOWS:
            assert_matches(got, reference, stock, rounding=2 * rounding)
            return
        assert_matches(got["out"], reference["out"], stock["out"], rounding=2 * rounding)
        stock_errors = errors(stock, reference)
        for name, error in errors(got, reference).items():
            assert error <= DOCUMENTED_FACTOR * max(stock_errors[name], rounding), name

    def expected_refusal(self):
        """Returns part of the error that the backend should raise, or None if it should run.

        These are the limits in docs/support.md, written out again, so that a new refusal is a
        failure.
        """
        name = self.backend.name
        has_bias = "relative_bias_tpl" in self._layer()[1] if self.through_layer else self.bias
        if name == "splash" and has_bias:
            return "takes no bias"
        if self.through_layer or name not in ("cudnn", "splash"):  # a layer's mask is dense
            return None
        # One query's dense mask, for one row, is only padding.
        is_dense = "dense" in self.fields and self.q_len > 1
        if name == "cudnn" and (has_bias or is_dense):
            return None
        left, right = self.window or (None, None)
        causal = self.causal or right == 0
        has_prefix = self.causal and right != 0 and "prefix" in self.fields
        left_hides_keys = left is not None and left < self.q_len - 1
        right_hides_keys = bool(right) and right < self.kv_len - 1 and (has_prefix or not causal)
        has_window = left_hides_keys or right_hides_keys
        same_lengths = self.q_len == self.kv_len
        head_shards = self.mesh.get("model", 1)
        heads = self.heads + -self.heads % head_shards
        on_ring = self.transform == "mesh" and heads % (head_shards * self.mesh["seq"])
        if "q_offset" in self.fields or (on_ring and (has_window or (causal and not same_lengths))):
            return "cannot offset the queries"
        if (
            name == "cudnn"
            and has_window
            and (has_prefix or not causal or self.q_len > self.kv_len)
        ):
            return "window must be causal"
        return None

    def run(self):
        """Checks the case against stock Praxis, on each draw of the data."""
        with self.backend.in_force():
            if self.through_layer:
                self._check_layer()
            else:
                self._check_function()

    def _check_function(self):
        dtype = self.backend.dtype
        fused = with_gradients(self._fused_function(), dtype)
        stock = {kind: with_gradients(self._on_praxis, kind) for kind in (jnp.float32, dtype)}
        random = Random(self.seed, DRAWS)
        x = self._operands(random)
        for draw in range(DRAWS):
            mask = self.mask(draw)
            allowed = self.allowed(draw)
            got = fused(x, mask)
            self.compare(got, stock[jnp.float32](x, allowed), stock[dtype](x, allowed))

            # A token has no effect at all on a query that may not see it.
            token = random.numpy.integers(self.kv_len)
            changed = [array.copy() for array in x]
            changed[1][:, token] += 3
            changed[2][:, token] += 3
            blind = allowed[:, 0].any(axis=-1) & ~allowed[:, 0, :, token]
            before = np.asarray(got["out"])[blind]
            after = np.asarray(fused(changed, mask)["out"])[blind]
            np.testing.assert_array_equal(before, after)

    def _operands(self, random):
        bias_shape = random.pick(1, self.batch), random.pick(1, self.heads), self.q_len, self.kv_len
        x = plain.operands(
            self.batch,
            self.q_len,
            self.heads,
            self.head_dim,
            kv_len=self.kv_len,
            kv_heads=self.kv_heads,
            bias=bias_shape if self.bias else None,
        )
        x[2] = noise(2, *x[2].shape[:3], self.value_dim)
        if self.by_distance:
            x[3] = x[3][:1]
        return x

    def _fused_function(self):
        """Returns our attention as a function of the operands and a mask, under its transform."""
        sharding = meshes.rows_on(**self.mesh) if self.transform == "mesh" else None

        def attend(x, mask):
            options = {"backend": self.backend.name, "sharding": sharding, **self.options}
            if self.by_distance:  # its table is the first row of the array
                table = jnp.resize(x[3][0, :, 0], (x[3].shape[1], 5))
                x = *x[:3], DistanceBias(table=table, q_positions=np.arange(self.q_len)[None])
            if self.sinks:
                options["extra_logit"] = jnp.full(self.heads, options["extra_logit"])
            if self.traced_scale:
                options["scale"] = 1 / jnp.sqrt(self.head_dim)
            return dot_product_attention(*x, mask=mask, **options)

        def row_by_row(x, mask):
            x = [jnp.broadcast_to(array, (self.batch, *array.shape[1:])) for array in x]
            return jax.vmap(attend)(*jax.tree.map(lambda array: array[:, None], (x, mask)))[:, 0]

        transformed = {"remat": jax.checkpoint(attend), "vmap": row_by_row}
        return transformed.get(self.transform, attend)

    def _on_praxis(self, x, allowed):
        """Returns stock Praxis's output for the same call."""
        query, key, value, *bias = x
        if self.by_distance:
            distance = np.arange(self.kv_len) - np.arange(self.q_len)[:, None]
            table = jnp.resize(bias[0][0, :, 0], (bias[0].shape[1], 5))
            bias = [table[None, :, np.clip(distance, -2, 2) + 2]]
        # Praxis needs one head size, so the values go through it a slice at a time.
        size = self.head_dim
        value = jnp.pad(value, [(0, 0)] * 3 + [(0, -self.value_dim % size)])
        parts = jnp.split(value, value.shape[3] // size, axis=3)
        outs = [plain.attend([query, key, v, *bias], allowed, **self.options) for v in parts]
        return jnp.concatenate(outs, axis=3)[..., : self.value_dim]

    def _check_layer(self):
        cls, fields = self._layer()
        pair = samples.attention_pair(cls, jit=True, **fields)
        lengths = dict.fromkeys((self.q_len, self.kv_len))
        inputs = samples.sequences(*lengths, batch=self.batch)
        runs = (
            (self.backend.name, self.backend.dtype),
            (None, jnp.float32),
            (None, self.backend.dtype),
        )
        for draw in range(DRAWS):
            mask = samples.additive(self.allowed(draw))
            self.compare(*(pair.run(*run, inputs, mask) for run in runs))

    def _layer(self):
        """Returns the class and the fields of the case's Praxis layer."""
        random = Random(self.seed, DRAWS)
        fields = {
            "num_heads": self.heads,
            "dim_per_head": self.head_dim,
            "hidden_dim": self.heads * self.head_dim,
            "atten_logit_cap": self.options["logit_cap"] or 0.0,
        }
        kind = random.pick("plain", "plain", "context", "multi-query", "grouped")
        if kind == "grouped" and self.heads > 1:  # the stock layer fails on one head
            return grouped_query_attention.GroupedQueryAttention, fields | {
                "num_kv_heads": self.kv_heads
            }
        fields["attention_extra_logit"] = self.options["extra_logit"]
        fields["use_rotary_position_emb"] = random.chance(0.3)
        if self.bias and self.q_len == self.kv_len:
            fields["relative_bias_tpl"] = pax_fiddle.Config(layers.RelativeBias)
            fields["do_eval"] = random.chance(0.5)
        if kind == "multi-query":
            return multi_query_attention.MultiQueryDotProductAttention, fields | {
                "num_kv_heads": self.kv_heads
            }
        fields["zero_fully_masked"] = self.options["zero_fully_masked"]
        for name in ("internal_enable_query_scale", "internal_enable_per_dim_scale"):
            fields[name] = random.chance(0.5)
        fields["scale_logits_by_head_dims"] = not fields["internal_enable_query_scale"]
        if kind == "context" and self.q_len == self.kv_len:
            context = {"left_context": random.pick(None, 1, 5), "right_context": random.pick(0, 2)}
            return conformers.DotProductAttentionWithContext, fields | context
        return attentions.DotProductAttention, fields


@pytest.mark.long(but=["seed 2."])
@pytest.mark.parametrize("seed", range(60), ids="seed {}.".format)
def test_matches_stock_or_declines_as_expected(seed, fresh_traces, request):
    case = Case(seed)
    case.use_a_real_gpu_if_asked(request.config)
    reason = case.backend.skip_reason()
    if reason:
        pytest.skip(reason)
    expected = case.expected_refusal()
    if expected:
        with pytest.raises(selection.BackendError, match=expected):
            case.run()
    else:
        case.run()


# Each of these plants a fault, and returns a test for the cases that reach it.
def drop_the_mask(patch):
    patch.setattr(praxis_masks, "from_praxis", lambda *_: LayerMask(Mask(causal=True)))
    return lambda case: case.through_layer and "segment_ids" in case.fields and not case.window


def widen_the_window(patch):
    right = Problem.left_window.fget
    patch.setattr(Problem, "left_window", property(lambda problem: right(problem) + 1))
    return lambda case: case.window and not (case.through_layer or case.bias)


def leave_the_bias_unscaled(patch):
    right = CudnnDotProductAttention._plan

    def wrong(layer, x, mask, *, scale, **settings):
        return right(layer, x._replace(bias=x.bias * (1 / scale)), mask, scale=scale, **settings)

    patch.setattr(CudnnDotProductAttention, "_plan", wrong)
    needed = "relative_bias_tpl", "scale_logits_by_head_dims"
    return lambda case: case.through_layer and all(map(case._layer()[1].get, needed))


@pytest.mark.parametrize("plant", [drop_the_mask, widen_the_window, leave_the_bias_unscaled])
@pytest.mark.long(but=["drop_the_mask"])
def test_a_planted_fault_is_caught(plant, monkeypatch, fresh_traces, request):
    reaches = plant(monkeypatch)

    def shows_the_fault(case):
        return (
            case.backend.name == "cudnn"
            and case.q_len == case.kv_len > 16
            and reaches(case)
            and set(case.fields) <= {"segment_ids"}
            and case.window != (2, 5)
            and case.transform != "mesh"
        )

    case = next(filter(shows_the_fault, map(Case, itertools.count())))
    case.use_a_real_gpu_if_asked(request.config)
    with pytest.raises(AssertionError, match="is off by"):
        case.run()
