"""Keeps arrays for the backward pass, whatever the policy of the remat around them.

`checkpoint_name` cannot do that: a Pax model chooses its own policy, and the default keeps nothing.
So the arrays pass through an identity primitive, whose own rule for remat ignores the policy.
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


def keep[T](arrays: T) -> T:
    """Returns the same arrays, marked so that remat saves them. They must have no gradient."""
    same: T = jax.tree.map(_kept.bind, arrays)
    return same


def _assign_to_a_pass(
    _policy: Any, is_unknown: Sequence[bool], _is_instantiated: Sequence[bool], equation: JaxprEqn
) -> Any:
    """Tells remat to run the identity in the forward pass, and to save its result.

    Returns:
      What JAX's partial evaluation asks of a rule: the equation for the forward pass, the one for
      the backward pass, whether the result is unknown in the forward pass, whether the backward
      pass computes it itself, and any other values to save.
    """
    if is_unknown[0]:  # the forward pass has nothing to keep
        return None, equation, [True], [True], []
    return equation, None, [False], [False], []


partial_eval.partial_eval_jaxpr_custom_rules[_kept] = _assign_to_a_pass
