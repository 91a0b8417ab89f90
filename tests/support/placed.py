"""A program with any choice of `features.ON_A_MESH`, around any function like `jax.nn`'s."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support.parity import noise

EXAMPLES, ROWS, KEYS, HEADS, SIZE = 2, 2, 16, 4, 8
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
# The first axis divides the examples, if anything does.
AXES = "stage", "data", "model"
AXIS_TYPES = {
    "automatic": (AUTO,) * 3,
    "automatic, stated": (AUTO,) * 3,
    "explicit": (EXPLICIT,) * 3,
    "mixed": (EXPLICIT, EXPLICIT, AUTO),
}
# How the queries lie, and how the keys and values do.
SPECS = {
    "rows": (P("data"),) * 2,
    "heads": (P(None, None, "model"),) * 2,
    "rows and heads": (P("data", None, "model"),) * 2,
    "fewer key heads than devices": (P(None, None, ("data", "model")), P()),
    "the sequence": (P(None, "data"),) * 2,
    "the queries' sequence": (P(None, "data"), P()),
    "the keys' rows and heads": (P(), P("data", None, "model")),
}


class Program:
    """The arrays, shardings and transforms of one case. `has` gives each feature's value."""

    def __init__(self, has):
        self.has = has
        self.mesh = jax.make_mesh((2, 2, 2), AXES, AXIS_TYPES[has["mesh"]])
        self.queries, self.keys = SPECS[has["sharded"]]
        q_len = 2 if has["call"] == "decoding" else KEYS
        kv_heads = 2 if has["sharded"].startswith("fewer") else HEADS
        self.arrays = {
            "query": noise(0, EXAMPLES, ROWS, q_len, HEADS, SIZE),
            "key": noise(1, EXAMPLES, ROWS, KEYS, kv_heads, SIZE),
            "value": noise(2, EXAMPLES, ROWS, KEYS, kv_heads, SIZE),
        }
        self.specs = {"query": self.queries, "key": self.keys, "value": self.keys}
        if has["call"] == "bias":
            self.arrays["bias"] = noise(3, EXAMPLES, 1, 1, KEYS, KEYS)
            self.specs["bias"] = P()
        if not has["examples"]:
            self.arrays = jax.tree.map(lambda array: array[0], self.arrays)
        else:
            first = None if has["examples"] == "vmap" else "stage"
            self.specs = {name: P(first, *spec) for name, spec in self.specs.items()}

    def on_one_device(self, attention):
        """Runs the program around `attention` with no mesh, and returns its results."""
        return jax.jit(self._transformed(attention, on_a_mesh=False))(self.arrays)

    def on_the_mesh(self, attention):
        """Runs the program around `attention` on sharded arrays, and returns its results."""
        takes_a_sharding = attention is not jax.nn.dot_product_attention
        if self.has["mesh"] == "automatic, stated" and takes_a_sharding:
            stated = NamedSharding(self.mesh, self.queries)
            attention = functools.partial(attention, sharding=stated)
        shardings = {name: NamedSharding(self.mesh, spec) for name, spec in self.specs.items()}
        arrays = jax.device_put(self.arrays, shardings)
        with jax.set_mesh(self.mesh):
            run = jax.jit(self._transformed(attention, on_a_mesh=True))
            if self.has["run"] == "exported":
                exported = jax.export.deserialize(jax.export.export(run)(arrays).serialize())
                return jax.jit(exported.call)(arrays)
            if self.has["run"] == "from the cache":
                run(arrays)
                jax.clear_caches()
            return run(arrays)

    def _transformed(self, attention, on_a_mesh):
        """Returns a function of the arrays, which calls `attention` under the case's transforms."""
        has = self.has
        run = functools.partial(self._attend, attention)
        if has["around"] == "remat":
            run = jax.checkpoint(run)
        if has["around"] == "scan":
            run = functools.partial(self._twice_in_a_scan, run)
        if has["gradient"] == "of each example":
            run = _with_gradients(run)
        if has["examples"] and on_a_mesh and "shard_map" in has["examples"]:
            run = self._in_a_shard_map(run)
        elif has["examples"]:
            run = jax.vmap(run, spmd_axis_name=self._named_axis() if on_a_mesh else None)
        return _with_gradients(run) if has["gradient"] == "of all" else run

    def _named_axis(self):
        """Returns the `vmap`'s mesh axis where the manual says to name it, and otherwise None.

        `sharding=` describes one example, and an exported program cannot ask about the rest.
        """
        case = self.has["mesh"], self.has["examples"], self.has["run"]
        must_be_named = case == ("automatic, stated", "vmap over a divided axis", "exported")
        return "stage" if must_be_named else None

    def _attend(self, attention, arrays):
        if self.has["call"] == "decoding":
            lengths = jnp.full(len(arrays["query"]), 11)
            return attention(**arrays, key_value_seq_lengths=lengths)
        if self.has["call"] == "packed":
            ids = np.arange(KEYS) // 6
            return attention(**arrays, mask=np.tril(ids[:, None] == ids))
        return attention(**arrays, is_causal=self.has["call"] == "causal")

    def _twice_in_a_scan(self, attend, arrays):
        def layer(query, _):
            return attend(arrays | {"query": query}), None

        query = arrays["query"]
        if self.has["sharded"] == "the keys' rows and heads":
            # On explicit axes the output lies like these keys, and the carry must start so too.
            query += jnp.zeros_like(arrays["key"][:, :1])
        return jax.lax.scan(layer, query, length=2)[0]

    def _in_a_shard_map(self, run):
        def of_its_own_example(arrays):
            results = run(jax.tree.map(lambda array: array[0], arrays))
            return jax.tree.map(lambda array: array[None], results)

        if self.has["examples"] == "shard_map over one axis":
            specs = {"in_specs": P("stage"), "out_specs": P("stage"), "axis_names": {"stage"}}
            return jax.shard_map(of_its_own_example, **specs)
        return jax.shard_map(
            of_its_own_example, in_specs=(self.specs,), out_specs=self.specs["query"]
        )


def _with_gradients(function):
    def run(arrays):
        out, pull_back = jax.vjp(function, arrays)
        return out, pull_back(jnp.sin(out))[0]

    return run
