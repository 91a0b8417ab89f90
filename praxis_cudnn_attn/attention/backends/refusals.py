"""The reasons for declining that several backends share."""

import jax
import jax.numpy as jnp

from praxis_cudnn_attn.attention.types import Problem, Refusal

ANOTHER_BACKEND = "use backend='auto'"
SUPPORTED_VERSIONS = "install the versions in docs/versions.md"

DROPOUT = Refusal(
    "its dropout cannot follow JAX's random keys",
    "set atten_dropout_prob to 0, and the stack's dropout_prob, which it inherits",
    changes_maths=True,
)
QUERY_OFFSET = Refusal(
    "it cannot offset the queries, as Mask.q_offset or a window on a ring of devices does",
    f"{ANOTHER_BACKEND}, or a mesh that divides the heads",
)


def not_16_bit(problem: Problem) -> Refusal | None:
    if problem.dtype in (jnp.bfloat16, jnp.float16):
        return None
    return Refusal(
        f"it takes only bfloat16 and float16, and the inputs are {problem.dtype}",
        "set fprop_dtype, or the layer's attention_dtype, to jnp.bfloat16",
        changes_maths=True,
    )


def wrong_device(problem: Problem, needed: str) -> Refusal:
    return Refusal(
        f"it needs {needed}, and the device is {problem.target}",
        f"run on one, or {ANOTHER_BACKEND}",
    )


def head_too_large(problem: Problem, limit: int) -> Refusal | None:
    if problem.head_dim <= limit:
        return None
    return Refusal(
        f"its head size is at most {limit} on {problem.target.name}, not {problem.head_dim}",
        "use more, smaller heads",
        changes_maths=True,
    )


def moved(name: str) -> Refusal:
    return Refusal(f"JAX {jax.__version__} lacks {name}", SUPPORTED_VERSIONS)
