"""All that reaches into other people's code: what we change there, and its private names."""

import functools
import importlib.util

from praxis_cudnn_attn.compat import pax_fixes, triton_library


@functools.cache
def make_pax_importable() -> None:
    """Mends what Praxis and Paxml 1.4.0 need of an older JAX.

    Once this package is installed, importing Praxis, Paxml or Lingvo calls it for you. Call it
    first yourself only if the package is merely on `PYTHONPATH`. Each fix applies only where
    something is missing, and a second call does nothing.
    """
    for package in ("praxis", "lingvo"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"The Praxis layers need `{package}`, which is not installed. "
                "Install this package's `pax` extra, then run `praxis-cudnn-attn install-pax`.",
                name=package,
            )
    # The start-up hook answers this import by calling this function, so no step may be under way.
    importlib.import_module("praxis")
    triton_library.load()
    pax_fixes.restore_removed_names()
    pax_fixes.defer_lingvo_ops()
    pax_fixes.mend_praxis()
