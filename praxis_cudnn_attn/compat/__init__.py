"""Praxis and Paxml 1.4.0 on current JAX. Each fix applies only where something is missing."""

import functools
import importlib.util

from praxis_cudnn_attn.compat import lingvo_ops, praxis_code, removed_names


@functools.cache
def apply() -> tuple[str, ...]:
    """Makes Praxis and Paxml importable, and returns the names of the fixes that were needed."""
    for package in ("praxis", "lingvo"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"The Praxis layers need `{package}`, which is not installed. "
                "Install this package's `pax` extra, then run `praxis-cudnn-attn install-pax`.",
                name=package,
            )
    return (*removed_names.restore(), *lingvo_ops.defer(), *praxis_code.mend())
