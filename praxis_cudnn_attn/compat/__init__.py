"""All that reaches into other libraries: what we change in them, and their private names.

`changes` lists every change, and `private` guards the use of private names. `pax_fixes` and
`triton_library` mend those libraries, and `start_up_hook` applies the fixes when Pax is imported.
"""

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
    # This import may make the start-up hook call this function again. It comes first, so that the
    # inner call finds no step half done.
    importlib.import_module("praxis")
    triton_library.load()
    pax_fixes.restore_removed_names()
    pax_fixes.defer_lingvo_ops()
    pax_fixes.mend_praxis()
