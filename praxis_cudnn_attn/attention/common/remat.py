"""Keeps arrays for the backward pass, whatever the policy of the remat around them.

A Pax model chooses its own policy, and the default keeps nothing, so `checkpoint_name` cannot ask.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir, partial_eval

_kept = Primitive("kept_for_the_backward_pass")
_kept.def_abstract_eval(lambda array: array)
_kept.def_impl(lambda array: array)
mlir.register_lowering(_kept, lambda _, array: [array])
batching.defvectorized(_kept)


def kept[T](arrays: T) -> T:
    """Returns the same arrays, which must have no gradient. Remat does not work them out again."""
    same: T = jax.tree.map(_kept.bind, arrays)
    return same


def _split(
    _policy: Any, is_unknown: Sequence[bool], _is_at_hand: Sequence[bool], step: JaxprEqn
) -> Any:
    """Tells remat in which pass the step goes.

    It returns the step for the forward pass, the step for the backward pass, whether the result is
    unknown to the first, whether it is at hand in the second, and what else must be saved.
    """
    if is_unknown[0]:  # the forward pass has nothing to keep
        return None, step, [True], [True], []
    return step, None, [False], [False], []


partial_eval.partial_eval_jaxpr_custom_rules[_kept] = _split
