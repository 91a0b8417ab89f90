"""A job on four devices. It runs the cases that its arguments name, and prints what happened."""

import contextlib
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning

from praxis_cudnn_attn import dot_product_attention, testing

ROWS = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], ["data"]), jax.P("data"))
X = np.random.default_rng(0).normal(size=(4, 16, 1, 16)).astype(jnp.bfloat16)

# The two calls of a pair take arrays of the same types, and differ only in a static setting.
PAIRS = {
    "causal": ({"is_causal": False}, {"is_causal": True}),
    "cap": ({"logit_cap": 1.0}, {"logit_cap": 2.0}),
    "scale": ({"scale": 0.1}, {"scale": 0.2}),
    "window": ({"local_window_size": 2}, {"local_window_size": 5}),
    "dropout": ({"dropout_rate": 0.1}, {"dropout_rate": 0.5}),
    "score": ({"score_mod": lambda s, *_: s / 2}, {"score_mod": lambda s, *_: s / 3}),
    "backend": ({"backend": "cudnn", "scale": 0.3}, {"backend": "blockwise", "scale": 0.3}),
}


def attention(settings, sharding=None):
    """Runs a sharded call. Returns its error against one device, and whether the cache hit."""
    options = {"backend": "blockwise", "dropout_key": jax.random.key(0)} | settings

    def both_passes(x, sharding):
        def attend(x):
            return dot_product_attention(x, x, x, sharding=sharding, **options)

        out, pull_back = jax.vjp(attend, x)
        return jnp.stack([out, *pull_back(x)]).astype(jnp.float32)

    jitted = jax.jit(both_passes, static_argnums=1)
    divided = jax.device_put(X, ROWS)
    events = []
    with testing.emulated_cudnn() if "backend" in settings else contextlib.nullcontext():
        lowered = jitted.lower(divided, sharding)
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        program = lowered.compile()
        jax.monitoring.clear_event_listeners()
        got, wanted = np.asarray(program(divided)), np.asarray(jitted(X, None))
    return {
        "error": float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)),
        "hit": "/jax/compilation_cache/cache_hits" in events,
    }


def another_library(factor):
    """Returns a function and an array of ones. Only its partitioning rule knows its `factor`."""

    def partition(factor, mesh, *_):
        return mesh, lambda x: x * factor, ROWS, (ROWS,)

    times = custom_partitioning(lambda x, factor: x * factor, static_argnums=(1,))
    times.def_partition(partition, sharding_rule="i -> i")
    return jax.jit(lambda x: times(x, factor)), jax.device_put(np.ones(4, np.float32), ROWS)


def run(case):
    name, _, number = case.partition(":")
    if name == "library":
        function, ones = another_library(int(number))
        alive.append(function)  # so that the next call's rule cannot get this one's address
        return float(function(ones)[0])
    if name == "stated":
        return attention({"is_causal": True}, ROWS)
    return attention(PAIRS[name][int(number)])


if __name__ == "__main__":
    alive = []
    print(json.dumps({case: run(case) for case in sys.argv[1:]}))
