"""A call with any choice of `features.FEATURES`, and the same call in dense float32.

The reference shares nothing with the package but `Mask`, whose fields it reads by itself.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn import DistanceBias, Mask, dot_product_attention
from tests.support import meshes, plain
from tests.support.features import SERVING
from tests.support.parity import errors, noise, precision

ROWS, KV_HEADS, KEYS, SIZE, PAGE = 2, 2, 60, 16, 12
RATE, CAP = 0.25, 3.0
QUERIES = {"as many as keys": KEYS, "fewer": 30, "decoding": 2}
MESHES = {
    "rows and heads": {"data": 2, "model": 2},
    "fewer key heads": {"model": 4},
    "all-to-all": {"seq": 2},
}
LATENT, TABLE = 12, np.random.default_rng(0).permutation(ROWS * KEYS // PAGE).reshape(ROWS, -1)
BUCKETS = np.repeat(np.arange(7), 3)
# Of each array's norm. A few rounding errors, where a wrong mask gives tenths.
TOLERANCES = {"float32": 2e-5, "bfloat16": 2**-5, "float16": 2**-8}


class Call:
    def __init__(self, features, **options):
        self.has, self.options = features, options
        self.dtype = jnp.dtype(features["dtype"])
        self.heads, self.q_len = KV_HEADS * features["group"], QUERIES[features["queries"]]
        self.mask = self._mask()
        self.q_lengths = np.int32([self.q_len] * 2)
        if features["lengths"] == "both":
            self.q_lengths[1] = self.q_len * 2 // 3
        if features["mixed"]:
            self.q_lengths = np.int32([1, self.q_len * 2 // 3])
        self.has_gradients = not any(features[name] for name in SERVING)
        self.where = list(np.indices((ROWS, self.heads, self.q_len, KEYS), np.int32))
        if self.mask.q_offset is not None:
            self.where[2] += self.mask.q_offset[:, None, None, None]
        self.allowed = self._allowed()
        self.floats = self._floats()

    def _mask(self):
        has, q_len = self.has, self.q_len
        random, key = np.random.default_rng(0), np.arange(KEYS) + np.zeros((ROWS, 1), int)
        ids = np.stack([np.searchsorted(ends, key[0]) for ends in ([4, 5, 41], [33])])
        own_ids = ids[:, KEYS - q_len :] if has["offset"] else ids[:, :q_len]
        left = KEYS - q_len or 3
        fields = {
            "causal": has["causal"] or has["prefix"],
            "window": {"back": (17, 0), "both ways": (21, 6)}.get(has["window"]),
            "segment_ids": has["ids"] and own_ids.astype(np.int32),
            "q_padding": np.arange(q_len) > [[q_len * 0.9 - 1], [q_len]],
            "kv_padding": key >= [[KEYS], [51]],
            "kv_lengths": np.int32([47, KEYS]),
            "prefix": key < [[9], [26]],
            "q_offset": np.int32([left, left - 7 * (has["offset"] == "traced")]),
            "dense": random.random(
                (ROWS, self.heads if has["dense"] == "by head" else 1, q_len, KEYS)
            )
            < 0.8,
            "mask_mod": lambda b, h, q, kv: ((q - kv < 20 + 9 * h) | (kv < 3)) & (kv != 7 + b),
        }
        if has["dense"]:
            fields["dense"][:, :1, :, 11] = False
            fields["dense"][:, : -(-len(fields["dense"][0]) // 2), :, 12] = False
        if has["ids"] == "for each side":  # no query has the id of the second row's last keys
            fields["kv_segment_ids"] = np.where(key >= [[KEYS], [55]], 9, ids).astype(np.int32)
        switches = has | {"kv_lengths": has["lengths"], "q_offset": has["offset"]}
        return Mask(
            **{
                name: one
                for name, one in fields.items()
                if switches.get(name, True) or name == "causal"
            }
        )

    def _allowed(self):
        allowed = plain.allowed_by(self.mask, ROWS, self.q_len, KEYS)
        if self.has["mask_mod"]:
            allowed = allowed & self.mask.mask_mod(*self.where)
        allowed = allowed & (np.arange(self.q_len) < self.q_lengths[:, None])[:, None, :, None]
        return np.broadcast_to(allowed, self.where[0].shape)

    def _floats(self):
        heads, q_len = self.heads, self.q_len
        query, key, value = plain.operands(ROWS, q_len, heads, SIZE, kv_len=KEYS, kv_heads=KV_HEADS)
        shapes = {"array": (1, heads, q_len, KEYS), "by key": (ROWS, heads, 1, KEYS)}
        shapes |= {"slopes": (heads,), "table": (heads, 7)}
        floats = {"query": query, "key": key, "value": value}
        if self.has["cache"]:  # numbers that 8 bits hold, with these scales
            floats |= {
                name: np.round(floats[name] * 2) * self._scale() for name in ("key", "value")
            }
        if kind := self.has["bias"]:
            floats["bias"] = noise(3, *shapes[kind]) / (16 if kind == "slopes" else 1)
        if kind := self.has["score_mod"]:
            weights = noise(4, heads, KEYS + 4)
            if kind == "NaN if hidden":  # its logarithm is taken
                weights = (1 + abs(weights)) * np.pad(
                    self.allowed.any(axis=(0, 2)), ((0, 0), (0, 4))
                )
            floats["weights"] = weights.astype(np.float32)
        if self.has["sinks"]:
            floats["sinks"] = noise(5, heads)
        return floats

    def _scale(self):
        shape = (ROWS, KEYS, KV_HEADS, 1) if "token" in self.has["cache"] else (KV_HEADS, 1)
        return np.random.default_rng(0).choice(np.float32([0.25, 0.5]), shape)

    def _stored(self, rows):
        """As the call gets the keys or the values, and their scale."""
        has, scale = self.has, self._scale() if self.has["cache"] else None
        rows = rows.astype(self.dtype) if scale is None else rows / scale
        if has["unused slots"] == "NaN":
            unused = ~self.allowed.reshape(ROWS, KV_HEADS, -1, KEYS).any(axis=2).swapaxes(1, 2)
            junk = np.where(unused, np.nan, 0).astype(self.dtype)[..., None]
            rows, scale = (rows, scale + junk) if np.ndim(scale) == 4 else (rows + junk, scale)
        if has["cache"]:
            rows = rows.astype(jnp.int8 if "int8" in has["cache"] else jnp.float8_e4m3fn)
        if not has["pages"]:
            return rows, scale
        return (
            x.reshape(-1, PAGE, *x.shape[2:])[TABLE.argsort(None)] if np.ndim(x) == 4 else x
            for x in (rows, scale)
        )

    def _end_to_end(self, rows):
        """A mixed batch's tokens, with zeros after the last."""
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
        if self.has["mesh"] == "ring":  # which is taken if the heads do not divide among it
            return meshes.rows_on(seq=2, model=2 if self.heads % 4 else 4)
        if self.has["mesh"] and self.has["mixed"]:
            return jax.NamedSharding(meshes.mesh(**MESHES[self.has["mesh"]]), jax.P(None, "model"))
        return meshes.rows_on(**MESHES[self.has["mesh"]]) if self.has["mesh"] else None

    def fused(self, floats, mask):
        has = self.has
        query, starts = floats["query"].astype(self.dtype), None
        if has["mixed"]:
            query, starts = self._end_to_end(query), jnp.cumsum(jnp.array([0, *self.q_lengths]))
        key, key_scale = self._stored(floats["key"])
        value, value_scale = (None, None) if has["latent"] else self._stored(floats["value"])
        bias = floats.get("bias")
        if has["bias"] == "slopes":
            bias = DistanceBias(slopes=bias)
        if has["bias"] == "table":
            bias = DistanceBias(table=bias, buckets=BUCKETS)
        if has["offset"] == "known":
            mask = dataclasses.replace(mask, q_offset=self.mask.q_offset)
        attend = functools.partial(
            dot_product_attention,
            bias=bias,
            mask=mask,
            score_mod=has["score_mod"] and functools.partial(self._score, floats["weights"]),
            logit_cap=CAP * has["cap"],
            extra_logit=floats.get("sinks"),
            zero_fully_masked=has["unused slots"] == "NaN" or has["dropout"],
            dropout_rate=RATE * has["dropout"],
            dropout_key=jax.random.key(0),
            return_residual=has["results"] == "residual",
            return_max_logit=has["results"] == "largest logit",
            page_table=TABLE if has["pages"] else None,
            key_scale=key_scale,
            value_scale=value_scale,
            query_starts=starts,
            value_size=LATENT if has["latent"] else None,
            query_seq_lengths=self.q_lengths if has["lengths"] == "both" else None,
            sharding=self._sharding(),
            **self.options,
        )
        if has["transform"] == "vmap":  # the first example is another call, which must not leak
            both = jax.vmap(lambda one: attend(one, key, value))(jnp.stack([query[:, ::-1], query]))
            return _finite(jax.tree.map(lambda one: one[1], both))
        return _finite((jax.checkpoint(attend) if has["transform"] else attend)(query, key, value))

    def dense(self, floats, factors):
        has, (b, h, q, kv), allowed = self.has, self.where, self.allowed
        key, value = (jnp.repeat(floats[name], has["group"], axis=2) for name in ("key", "value"))
        value = key[..., :LATENT] if has["latent"] else value
        logits = jnp.einsum("btnh,bsnh->bnts", floats["query"], key) / SIZE**0.5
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
        largest = jax.lax.stop_gradient(jnp.where(allowed, logits, -np.inf).max(axis=(2, 3)))
        weights, sees_any = jnp.where(allowed, jnp.exp(logits), 0), allowed.any(axis=3)
        total = weights.sum(axis=3) + (jnp.exp(floats["sinks"])[:, None] if has["sinks"] else 0)
        probs = factors * weights / jnp.where(total > 0, total, 1)[..., None]
        if not (has["sinks"] or has["unused slots"] == "NaN" or has["dropout"]):
            probs = jnp.where(sees_any[..., None], probs, 1 / KEYS)
        out = jnp.einsum("bnts,bsnh->btnh", probs, value)
        out *= (np.arange(self.q_len) < self.q_lengths[:, None])[..., None, None]
        lse = jnp.log(jnp.where(total > 0, total, 1)).swapaxes(1, 2)
        if has["mixed"]:
            out, lse = self._end_to_end(out), self._end_to_end(lse)
            if has["sinks"]:
                lse = lse.at[self.q_lengths.sum() :].set(floats["sinks"])
        return _finite(
            {"residual": (out, lse), "largest logit": (out, largest)}.get(has["results"], out)
        )

    def check(self):
        """The output, the other results, and every gradient."""
        with precision(self.dtype):
            factors = self._dropout() if self.has["dropout"] else np.float32(1)
            got = self._with_gradients(self.fused)(self.floats, self.mask)
        with precision(jnp.float32):
            wanted = self._with_gradients(self.dense)(self.floats, factors)
        for name, error in errors(got, wanted).items():
            assert error <= TOLERANCES[self.dtype.name], f"{name} is off by {error:.1e}"
        if self.has["dropout"] and self.dtype == jnp.float32 and "gradients" in got:
            with precision(self.dtype):
                self._check_a_finite_difference(got["gradients"])

    def _with_gradients(self, attend):
        def run(floats, given):
            if not self.has_gradients:
                return {"results": attend(floats, given)}
            results, pull_back = jax.vjp(lambda floats: attend(floats, given), floats)
            return {"results": results, "gradients": pull_back(_cotangents(results))[0]}

        return jax.jit(run)

    def _dropout(self):
        """With a unit vector as each value, the output is the probabilities that were kept."""
        units = np.broadcast_to(
            np.eye(KEYS, dtype=np.float32)[:, None], (ROWS, KEYS, KV_HEADS, KEYS)
        )
        out = jax.jit(self.fused)(
            self.floats | {"value": units * (2 if self.has["cache"] else 1)}, self.mask
        )[0]
        kept = np.asarray(out).swapaxes(1, 2) > 0
        count = self.allowed.sum()
        assert abs(kept.sum() - (1 - RATE) * count) <= 5 * (RATE * count) ** 0.5
        return kept.astype(np.float32) / (1 - RATE)

    def _check_a_finite_difference(self, gradients):
        """Along the gradient itself, where an error in any of its arrays adds to the slope."""
        sizes = jax.tree.map(lambda one: np.linalg.norm(one) or 1, gradients)
        attend = jax.jit(self.fused)

        def loss(step):
            moved = jax.tree.map(lambda x, g, n: x + step * g / n, self.floats, gradients, sizes)
            results = attend(moved, self.mask)
            pairs = zip(results, _cotangents(results), strict=True)
            has_gradient = 1 if self.has["results"] == "largest logit" else 2
            return sum(np.vdot(*np.float64(pair)) for pair in list(pairs)[:has_gradient])

        slope = sum(np.linalg.norm(one) for one in jax.tree.leaves(gradients))
        np.testing.assert_allclose((loss(1e-3) - loss(-1e-3)) / 2e-3, slope, rtol=5e-3)


def _finite(results):
    """As a list. A query or a head that sees nothing has minus infinity, which becomes 0."""
    return [
        jnp.where(one == -np.inf, 0, one).astype(jnp.float32) for one in jax.tree.leaves(results)
    ]


def _cotangents(results):
    return [jnp.asarray(noise(90 + place, *one.shape)) for place, one in enumerate(results)]
