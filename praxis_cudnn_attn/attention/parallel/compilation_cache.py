"""Keeps JAX's compilation cache from taking one attention for another.

On several devices, JAX lowers a call that the compiler partitions with no body. All that stands for
the body is the address of a Python object. Another object can have that address later, and a user
can tell JAX to leave addresses out of the cache's key. So such a call also takes a fingerprint of
its body as an operand, which no cache can ignore.
"""

import hashlib
import logging

import jax
import numpy as np

from praxis_cudnn_attn.attention.common import installation
from praxis_cudnn_attn.attention.common.log import log_once
from praxis_cudnn_attn.attention.parallel.per_device import PassInputs
from praxis_cudnn_attn.attention.route import Route

type Fingerprint = tuple[np.uint32, ...]

# JAX's settings that change what a body computes. Its matmul precision is part of the route.
_SETTINGS = "jax_enable_x64", "jax_threefry_partitionable"
_IGNORES_ADDRESSES = "jax_remove_custom_partitioning_ptr_from_cache_key"


def fingerprint(route: Route, inputs: PassInputs) -> Fingerprint:
    """Hashes all that decides what a pass computes, beside the types of its arrays.

    It is the same in every process of a job. It comes as single numbers, since JAX writes those
    into the program, and may turn an array into an argument.
    """
    settings = jax.config.values
    parts = (
        route,
        jax.tree.structure(inputs),  # which holds the static fields of the mask and the cache
        [settings.get(name) for name in _SETTINGS],
        installation.library_versions(),
        installation.source_digest(),
    )
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return tuple(np.frombuffer(digest, np.uint32, count=4))


def report_a_miss() -> None:
    """Says why the cache will not have the program that is being partitioned, if it is on."""
    settings = jax.config.values
    is_on = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    if is_on and not settings.get(_IGNORES_ADDRESSES):
        log_once(
            logging.WARNING,
            "JAX's compilation cache will miss this program at every start, since its attention "
            "runs on several devices with no stated sharding. State it: `blnh` on a layer, or "
            "`sharding=` on the function.",
        )
