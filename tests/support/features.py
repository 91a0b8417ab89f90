"""The features of a call, listed once, and sets of cases in which they meet.

A new feature is a line in `FEATURES`, and its meaning in `tests/support/combined.py`.
"""

import functools

import covertable

OFF_OR_ON = [False, True]
# The first value of each is the plainest.
FEATURES = {
    "dtype": ["bfloat16", "float16", "float32"],
    "group": [1, 2, 3],
    "queries": ["as many as keys", "fewer", "decoding"],
    "causal": OFF_OR_ON,
    "window": [None, "back", "both ways"],
    "ids": [None, "shared", "for each side"],
    "q_padding": OFF_OR_ON,
    "kv_padding": OFF_OR_ON,
    "lengths": [None, "keys", "both"],
    "prefix": OFF_OR_ON,
    "offset": [None, "traced", "known"],
    "dense": [None, "shared", "by head"],
    "mask_mod": OFF_OR_ON,
    "bias": [None, "array", "by key", "slopes", "table"],
    "score_mod": [None, "gate", "table", "NaN if hidden"],
    "cap": OFF_OR_ON,
    "sinks": OFF_OR_ON,
    "dropout": OFF_OR_ON,
    "results": ["output", "residual", "largest logit"],
    "pages": OFF_OR_ON,
    "cache": [None, "int8 by token", "FP8 by head"],
    "latent": OFF_OR_ON,
    "mixed": OFF_OR_ON,
    "unused slots": ["finite", "NaN"],
    "transform": [None, "remat", "vmap"],
    "mesh": [None, "rows and heads", "fewer key heads", "all-to-all", "ring"],
}
PLAINEST = {name: values[0] for name, values in FEATURES.items()}


def only_if(name, values, other, allowed):
    """Returns a constraint: `name` has one of `values` only if `other` has one of `allowed`."""
    first = {"operator": "in", "left": name, "values": values}
    then = {"operator": "in", "left": other, "values": allowed}
    return {"operator": "or", "conditions": [{"operator": "not", "condition": first}, then]}


SERVING = "pages", "cache", "latent", "mixed"  # with any of these, a call has no gradient
_WHOLE_ROWS = [None, "rows and heads", "fewer key heads"]
FOR_ANY_BACKEND = [
    only_if("ids", ["shared"], "queries", ["as many as keys"]),
    only_if("mesh", ["fewer key heads"], "group", [2]),  # a query head for each of four devices
    only_if("pages", [True], "mesh", _WHOLE_ROWS),
    only_if("cache", FEATURES["cache"][1:], "mesh", _WHOLE_ROWS),
    *(only_if(name, [True], "mesh", _WHOLE_ROWS) for name in ("latent", "mixed")),
    *(only_if(name, [True], "dropout", [False]) for name in ("latent", "mixed")),
    only_if("mixed", [True], "lengths", [None, "keys"]),
]

# What each form of cuDNN takes. A feature that is not named keeps its plainest value.
_ANY_FORM = {
    "dtype": ["bfloat16", "float16"],
    "group": [1, 3],
    "sinks": OFF_OR_ON,
    "results": ["output", "residual"],
    "transform": [None, "remat", "vmap"],
    "mesh": [None, "rows and heads", "ring"],
}
_BY_FLAGS = _ANY_FORM | {"causal": OFF_OR_ON, "cap": OFF_OR_ON, "window": [None, "back"]}
_DOCUMENTS = _BY_FLAGS | {"ids": ["shared", "for each side"]}
_DOCUMENTS |= {"q_padding": OFF_OR_ON, "kv_padding": OFF_OR_ON}
_ANY_MASK = _ANY_FORM | {
    name: FEATURES[name][:2] for name in ("causal", "ids", "lengths", "prefix")
}
_ANY_MASK |= {"window": [None, "both ways"], "offset": [None, "traced"]}
_OR_NAN = {"unused slots": ["finite", "NaN"]}
CUDNN_FORMS = {
    "Rows": _BY_FLAGS | {"lengths": FEATURES["lengths"]},
    "Packed": _DOCUMENTS,
    "AfterACache": _BY_FLAGS
    | {"causal": [True], "queries": ["fewer"], "offset": ["known"], "window": [None]}
    | {"mesh": [None, "rows and heads"], "lengths": [None, "keys"]},
    "Bias": _ANY_MASK
    | _OR_NAN
    | {"bias": ["array", "by key", "table"], "dense": [None, "by head"]},
    "MaskAsBias": _ANY_FORM | _OR_NAN | {"causal": OFF_OR_ON, "dense": ["shared"]},
    # Without a bias, cuDNN leaves a batch that has NaN in its padding to the fallback.
    "Fallback": _DOCUMENTS
    | {"kv_padding": [True], "unused slots": ["NaN"], "window": [None], "mesh": [None]}
    | {"ids": [None, "shared"], "transform": [None, "vmap"]},
}
# The kernel that must run in each case of a form.
CUDNN_KERNELS = {
    "Rows": "rows",
    "Packed": "packed",
    "AfterACache": "rows",
    "Bias": "bias",
    "MaskAsBias": "bias",
    "Fallback": "triton",
}
_A_WINDOW_AS_A_FLAG = [
    only_if("window", ["back"], "causal", [True]),
    only_if("window", ["back"], "mesh", [None, "rows and heads"]),
    only_if("window", ["back"], "ids", [None, "shared"]),
    only_if("window", ["back"], "lengths", [None]),
    only_if("window", ["back"], "kv_padding", [False]),
]


# What a program may do around a call that `jax.nn` could make. `placed.py` has their meaning.
ON_A_MESH = {
    "backend": ["blockwise", "triton", "cudnn", "stock"],
    "call": ["causal", "packed", "bias", "decoding"],
    "mesh": ["automatic", "automatic, stated", "explicit", "mixed"],
    "sharded": [
        *("rows", "heads", "rows and heads", "fewer key heads than devices"),
        *("the sequence", "the queries' sequence", "the keys' rows and heads"),
    ],
    "examples": [
        *(None, "vmap", "vmap over a divided axis"),
        *("shard_map over one axis", "shard_map over all axes"),
    ],
    "gradient": [None, "of all", "of each example"],
    "around": [None, "remat", "scan"],
    "run": ["jitted", "exported", "from the cache"],
}
_FOR_A_MESH = [
    # With every axis manual, each device must hold whole rows and their key heads.
    only_if("examples", ["shard_map over all axes"], "sharded", ON_A_MESH["sharded"][:3]),
    only_if("examples", ["shard_map over all axes"], "gradient", [None, "of all"]),
    only_if("run", ["exported"], "mesh", ON_A_MESH["mesh"][:3]),  # JAX cannot save a mixed one
    # An emulated kernel exists only in the process that traced it.
    only_if("run", ["exported", "from the cache"], "backend", ["blockwise", "stock"]),
]


@functools.cache
def cases_on_a_mesh(strength=2):
    """Returns cases in which every `strength` features of `ON_A_MESH` meet."""
    table = covertable.make(ON_A_MESH, strength=strength, constraints=_FOR_A_MESH, salt="mesh")
    return [{name: case[name] for name in ON_A_MESH} for case in table]


def limits(form):
    """Returns the values that a form takes for each feature, and the constraints between them.

    Triton takes them all. Training has cases of its own, so that each pair meets in the gradients.
    """
    if form == "triton":
        return FEATURES | {name: FEATURES[name][:1] for name in SERVING}, FOR_ANY_BACKEND
    if form.endswith("serving"):
        is_served = [{"operator": "ne", "left": name, "value": PLAINEST[name]} for name in SERVING]
        rules = [*FOR_ANY_BACKEND, {"operator": "or", "conditions": is_served}]
        return FEATURES | {"mesh": _WHOLE_ROWS}, rules
    values = {name: [value] for name, value in PLAINEST.items()} | CUDNN_FORMS[form]
    return values, FOR_ANY_BACKEND + _A_WINDOW_AS_A_FLAG


@functools.cache
def cases(form, strength=2):
    """Returns a form's cases, which are the same in every run.

    Each allowed choice of values for any `strength` features is in at least one of them.
    """
    values, constraints = limits(form)
    table = covertable.make(values, strength=strength, constraints=constraints, salt=form)
    return [{name: case[name] for name in FEATURES} for case in table]


def name_of(case):
    """Returns a case's id, which lists the features that are not at their plainest."""
    return ", ".join(
        name if value is True else f"{name}={value}"
        for name, value in case.items()
        if value != PLAINEST[name]
    )
