"""A call with any choice of `features.FEATURES`, and the same call in dense float32.

The reference shares nothing with the package but `Mask`, whose fields it reads by itself.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn import DistanceBias, Mask, dot_product_attention
from tests.support import meshes, plain
from tests.support.features import SERVING
from tests.support.parity import errors, noise, precision

ROWS, KV_HEADS, KEYS, HEAD_DIM = 2, 2, 60, 16
DROPOUT_RATE = 0.25
CAP = 3.0
LATENT_VALUE_DIM = 12
PAGE_SIZE = 12
PAGE_TABLE = np.random.default_rng(0).permutation(ROWS * KEYS // PAGE_SIZE).reshape(ROWS, -1)
BUCKETS = np.repeat(np.arange(7), 3)
QUERIES = {"as many as keys": KEYS, "fewer": 30, "decoding": 2}
WINDOWS = {None: None, "back": (17, 0), "both ways": (21, 6)}
MESHES = {
    "rows and heads": {"data": 2, "model": 2},
    "fewer key heads": {"model": 4},
    "all-to-all": {"seq": 2},
}
# These are relative to each array's norm, and allow a few roundings. A wrong mask gives tenths.
TOLERANCES = {"float32": 2e-5, "bfloat16": 2**-5, "float16": 2**-8}


class Call:
    """One call of `dot_product_attention`, with its data and its reference.

    Attributes:
      has: The value of each of `features.FEATURES`.
      options: More arguments for the call, such as its backend.
      indices: The row, head, query position and key of each logit, as `[B,N,T,S]` arrays.
      allowed: Whether each logit is visible, as `[B,N,T,S]` booleans.
      floats: The arrays that get gradients, by name, in float32.
    """

    def __init__(self, features, **options):
        self.has = features
        self.options = options
        self.dtype = jnp.dtype(features["dtype"])
        self.heads = KV_HEADS * features["group"]
        self.q_len = QUERIES[features["queries"]]
        self.has_gradients = not any(features[name] for name in SERVING)
        self.zero_fully_masked = features["unused slots"] == "NaN" or features["dropout"]
        self.mask = self._mask()
        self.q_lengths = self._q_lengths()
        self.indices = self._indices()
        self.allowed = self._allowed()
        self.floats = self._floats()

    def check(self):
        """Asserts that the output, the other results and every gradient match the reference."""
        with precision(self.dtype):
            factors = self._dropout_factors() if self.has["dropout"] else np.float32(1)
            got = self._with_gradients(self.fused)(self.floats, self.mask)
        with precision(jnp.float32):
            wanted = self._with_gradients(self.dense)(self.floats, factors)
        for name, error in errors(got, wanted).items():
            assert error <= TOLERANCES[self.dtype.name], f"{name} is off by {error:.1e}"
        if self.has["dropout"] and self.dtype == jnp.float32 and "gradients" in got:
            with precision(self.dtype):
                self._check_a_finite_difference(got["gradients"])

    def fused(self, floats, mask):
        """Returns the package's results, as a list of float32 arrays."""
        has = self.has
        query = floats["query"].astype(self.dtype)
        query_starts = None
        if has["mixed"]:
            query = self._end_to_end(query)
            query_starts = jnp.cumsum(jnp.array([0, *self.q_lengths]))

        key, key_scale = self._as_stored(floats["key"])
        value, value_scale = None, None
        if not has["latent"]:
            value, value_scale = self._as_stored(floats["value"])

        bias = floats.get("bias")
        if has["bias"] == "slopes":
            bias = DistanceBias(slopes=bias)
        if has["bias"] == "table":
            bias = DistanceBias(table=bias, buckets=BUCKETS)
        if has["offset"] == "known":  # the argument's offset is traced
            mask = dataclasses.replace(mask, q_offset=self.mask.q_offset)
        score_mod = functools.partial(self._score, floats["weights"]) if has["score_mod"] else None

        attend = functools.partial(
            dot_product_attention,
            bias=bias,
            mask=mask,
            score_mod=score_mod,
            logit_cap=CAP if has["cap"] else 0.0,
            extra_logit=floats.get("sinks"),
            zero_fully_masked=self.zero_fully_masked,
            dropout_rate=DROPOUT_RATE if has["dropout"] else 0.0,
            dropout_key=jax.random.key(0),
            return_residual=has["results"] == "residual",
            return_max_logit=has["results"] == "largest logit",
            page_table=PAGE_TABLE if has["pages"] else None,
            key_scale=key_scale,
            value_scale=value_scale,
            query_starts=query_starts,
            value_size=LATENT_VALUE_DIM if has["latent"] else None,
            query_seq_lengths=self.q_lengths if has["lengths"] == "both" else None,
            sharding=self._sharding(),
            **self.options,
        )
        if has["transform"] == "vmap":  # the first example is another call, which must not leak
            examples = jnp.stack([query[:, ::-1], query])
            results = jax.vmap(lambda example: attend(example, key, value))(examples)
            return _finite_list(jax.tree.map(lambda array: array[1], results))
        if has["transform"] == "remat":
            attend = jax.checkpoint(attend)
        return _finite_list(attend(query, key, value))

    def dense(self, floats, dropout_factors):
        """Returns the reference's results, in the same form as `fused`."""
        has = self.has
        key, value = (jnp.repeat(floats[name], has["group"], axis=2) for name in ("key", "value"))
        if has["latent"]:
            value = key[..., :LATENT_VALUE_DIM]
        logits = self._dense_logits(floats, key)
        largest = jax.lax.stop_gradient(jnp.where(self.allowed, logits, -np.inf).max(axis=(2, 3)))

        weights = jnp.where(self.allowed, jnp.exp(logits), 0)
        total = weights.sum(axis=3) + (jnp.exp(floats["sinks"])[:, None] if has["sinks"] else 0)
        probs = dropout_factors * weights / jnp.where(total > 0, total, 1)[..., None]
        if not (has["sinks"] or self.zero_fully_masked):  # a query that sees nothing gets the mean
            sees_any = self.allowed.any(axis=3)
            probs = jnp.where(sees_any[..., None], probs, 1 / KEYS)

        out = jnp.einsum("bnts,bsnh->btnh", probs, value)
        out *= self._live_queries()[..., None, None]
        lse = jnp.log(jnp.where(total > 0, total, 1)).swapaxes(1, 2)
        if has["mixed"]:
            out, lse = self._end_to_end(out), self._end_to_end(lse)
            if has["sinks"]:
                lse = lse.at[self.q_lengths.sum() :].set(floats["sinks"])

        results = {"output": out, "residual": (out, lse), "largest logit": (out, largest)}
        return _finite_list(results[has["results"]])

    def _dense_logits(self, floats, key):
        """Returns the reference's logits, after the bias, the score function and the cap."""
        has = self.has
        b, h, q, kv = self.indices
        logits = jnp.einsum("btnh,bsnh->bnts", floats["query"], key) / HEAD_DIM**0.5
        if has["bias"] == "slopes":
            logits -= floats["bias"][h] * abs(q - kv)
        elif has["bias"] == "table":
            logits += floats["bias"][h, BUCKETS[np.clip(kv - q, -10, 10) + 10]]
        elif has["bias"]:
            logits += floats["bias"]
        if has["score_mod"]:
            weights = jnp.where(floats["weights"] == 0, 1, floats["weights"])
            logits = self._score(weights, logits, b, h, q, kv)
        if has["cap"]:
            logits = CAP * jnp.tanh(logits / CAP)
        return logits

    def _mask(self):
        has = self.has
        q_len = self.q_len
        keys = np.tile(np.arange(KEYS), (ROWS, 1))
        kv_ids = np.stack([np.searchsorted(ends, keys[0]) for ends in ([4, 5, 41], [33])])

        fields = {"causal": has["causal"] or has["prefix"], "window": WINDOWS[has["window"]]}
        if has["ids"]:
            q_ids = kv_ids[:, KEYS - q_len :] if has["offset"] else kv_ids[:, :q_len]
            fields["segment_ids"] = q_ids.astype(np.int32)
        if has["ids"] == "for each side":  # no query has the id of the second row's last keys
            fields["kv_segment_ids"] = np.where(keys >= [[KEYS], [55]], 9, kv_ids).astype(np.int32)
        if has["q_padding"]:
            fields["q_padding"] = np.arange(q_len) > [[q_len * 0.9 - 1], [q_len]]
        if has["kv_padding"]:
            fields["kv_padding"] = keys >= [[KEYS], [51]]
        if has["lengths"]:
            fields["kv_lengths"] = np.int32([47, KEYS])
        if has["prefix"]:
            fields["prefix"] = keys < [[9], [26]]
        if has["offset"]:
            first = 3 if q_len == KEYS else KEYS - q_len
            second = first - 7 if has["offset"] == "traced" else first
            fields["q_offset"] = np.int32([first, second])
        if has["dense"]:
            fields["dense"] = self._dense_mask()
        if has["mask_mod"]:
            fields["mask_mod"] = lambda b, h, q, kv: (
                ((q - kv < 20 + 9 * h) | (kv < 3)) & (kv != 7 + b)
            )
        return Mask(**fields)

    def _dense_mask(self):
        """Returns a random mask, which hides key 11 from one head and key 12 from half of them."""
        heads = self.heads if self.has["dense"] == "by head" else 1
        dense = np.random.default_rng(0).random((ROWS, heads, self.q_len, KEYS)) < 0.8
        dense[:, :1, :, 11] = False
        dense[:, : math.ceil(heads / 2), :, 12] = False
        return dense

    def _q_lengths(self):
        two_thirds = self.q_len * 2 // 3
        if self.has["mixed"]:
            return np.int32([1, two_thirds])
        if self.has["lengths"] == "both":
            return np.int32([self.q_len, two_thirds])
        return np.int32([self.q_len, self.q_len])

    def _live_queries(self):
        """Returns `[B,T]` booleans, which say whether each query is within its row's length."""
        return np.arange(self.q_len) < self.q_lengths[:, None]

    def _indices(self):
        b, h, q, kv = np.indices((ROWS, self.heads, self.q_len, KEYS), np.int32)
        if self.mask.q_offset is not None:
            q += self.mask.q_offset[:, None, None, None]
        return b, h, q, kv

    def _allowed(self):
        allowed = plain.allowed_by(self.mask, ROWS, self.q_len, KEYS)
        if self.has["mask_mod"]:
            allowed = allowed & self.mask.mask_mod(*self.indices)
        allowed = allowed & self._live_queries()[:, None, :, None]
        return np.broadcast_to(allowed, self.indices[0].shape)

    def _floats(self):
        has = self.has
        heads = self.heads
        query, key, value = plain.operands(
            ROWS, self.q_len, heads, HEAD_DIM, kv_len=KEYS, kv_heads=KV_HEADS
        )
        floats = {"query": query, "key": key, "value": value}
        if has["cache"]:  # numbers that 8 bits hold, with these scales
            for name in ("key", "value"):
                floats[name] = np.round(floats[name] * 2) * self._cache_scale()
        if has["bias"]:
            shapes = {
                "array": (1, heads, self.q_len, KEYS),
                "by key": (ROWS, heads, 1, KEYS),
                "slopes": (heads,),
                "table": (heads, 7),
            }
            bias = noise(3, *shapes[has["bias"]])
            floats["bias"] = bias / 16 if has["bias"] == "slopes" else bias
        if has["score_mod"]:
            weights = noise(4, heads, KEYS + 4)
            if has["score_mod"] == "NaN if hidden":  # its logarithm is taken
                is_seen = np.pad(self.allowed.any(axis=(0, 2)), ((0, 0), (0, 4)))
                weights = np.where(is_seen, 1 + abs(weights), 0)
            floats["weights"] = weights.astype(np.float32)
        if has["sinks"]:
            floats["sinks"] = noise(5, heads)
        return floats

    def _cache_scale(self):
        shape = (ROWS, KEYS, KV_HEADS, 1) if "token" in self.has["cache"] else (KV_HEADS, 1)
        return np.random.default_rng(0).choice(np.float32([0.25, 0.5]), shape)

    def _as_stored(self, rows):
        """Returns the keys or the values as the call is given them, and their scale or None."""
        has = self.has
        scale = self._cache_scale() if has["cache"] else None
        rows = rows.astype(self.dtype) if scale is None else rows / scale
        has_token_scales = np.ndim(scale) == 4

        if has["unused slots"] == "NaN":
            unused = ~self.allowed.reshape(ROWS, KV_HEADS, -1, KEYS).any(axis=2).swapaxes(1, 2)
            junk = np.where(unused, np.nan, 0).astype(self.dtype)[..., None]
            if has_token_scales:  # int8 holds no NaN
                scale = scale + junk
            else:
                rows = rows + junk
        if has["cache"]:
            rows = rows.astype(jnp.int8 if "int8" in has["cache"] else jnp.float8_e4m3fn)
        if has["pages"]:
            rows = _in_pages(rows)
            if has_token_scales:
                scale = _in_pages(scale)
        return rows, scale

    def _end_to_end(self, rows):
        """Joins the rows' tokens into a mixed batch, with zeros after the last."""
        joined = jnp.concatenate([row[:n] for row, n in zip(rows, self.q_lengths, strict=True)])
        return jnp.pad(joined, [(0, self.q_len - len(joined))] + [(0, 0)] * (joined.ndim - 1))

    def _score(self, weights, score, b, h, q, kv):
        match self.has["score_mod"]:
            case "gate":
                return 0.7 * score + jnp.tanh(weights[h, jnp.clip(q, 0, KEYS)] - weights[h, kv])
            case "table":
                return score + weights[h, jnp.clip(q - kv, -9, 30) + 9]
        return score + jnp.log(weights[h, kv])

    def _sharding(self):
        mesh = self.has["mesh"]
        if not mesh:
            return None
        if mesh == "ring":  # which is taken if the heads do not divide among it
            return meshes.rows_on(seq=2, model=2 if self.heads % 4 else 4)
        if self.has["mixed"]:
            return jax.NamedSharding(meshes.mesh(**MESHES[mesh]), jax.P(None, "model"))
        return meshes.rows_on(**MESHES[mesh])

    def _with_gradients(self, attend):
        """Returns a jitted function that gives the results of `attend`, and any gradients."""

        def run(floats, other):
            if not self.has_gradients:
                return {"results": attend(floats, other)}
            results, pull_back = jax.vjp(lambda floats: attend(floats, other), floats)
            return {"results": results, "gradients": pull_back(_cotangents(results))[0]}

        return jax.jit(run)

    def _dropout_factors(self):
        """Returns the factor that dropout gives each probability, and checks how many it keeps.

        With a unit vector as each value, the output is the probabilities that were kept.
        """
        units = np.eye(KEYS, dtype=np.float32)[:, None]
        units = np.broadcast_to(units, (ROWS, KEYS, KV_HEADS, KEYS))
        floats = self.floats | {"value": units * (2 if self.has["cache"] else 1)}
        out = jax.jit(self.fused)(floats, self.mask)[0]
        kept = np.asarray(out).swapaxes(1, 2) > 0
        count = self.allowed.sum()
        assert abs(kept.sum() - (1 - DROPOUT_RATE) * count) <= 5 * (DROPOUT_RATE * count) ** 0.5
        return kept.astype(np.float32) / (1 - DROPOUT_RATE)

    def _check_a_finite_difference(self, gradients):
        """Checks the slope along the gradient itself, where an error in any of its arrays shows."""
        norms = jax.tree.map(lambda gradient: np.linalg.norm(gradient) or 1, gradients)
        attend = jax.jit(self.fused)

        def loss(step):
            def move(array, gradient, norm):
                return array + step * gradient / norm

            results = attend(jax.tree.map(move, self.floats, gradients, norms), self.mask)
            pairs = list(zip(results, _cotangents(results), strict=True))
            if self.has["results"] == "largest logit":  # which has no gradient
                pairs = pairs[:1]
            return sum(np.vdot(*np.float64(pair)) for pair in pairs)

        slope = sum(np.linalg.norm(gradient) for gradient in jax.tree.leaves(gradients))
        np.testing.assert_allclose((loss(1e-3) - loss(-1e-3)) / 2e-3, slope, rtol=5e-3)


def _in_pages(rows):
    """Cuts `[B,S,K,H]` rows into pages, and puts each page where `PAGE_TABLE` says that it is."""
    return rows.reshape(-1, PAGE_SIZE, *rows.shape[2:])[PAGE_TABLE.argsort(None)]


def _finite_list(results):
    """Lists the results in float32, with 0 for the minus infinity of whatever sees nothing."""
    arrays = jax.tree.leaves(results)
    return [jnp.where(array == -np.inf, 0, array).astype(jnp.float32) for array in arrays]


def _cotangents(results):
    return [jnp.asarray(noise(90 + place, *array.shape)) for place, array in enumerate(results)]
