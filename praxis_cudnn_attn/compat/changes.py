"""Every change that this package makes to other people's code. `doctor` prints this list.

`put` makes a change for good, `temporarily` makes one for a while, and `record` notes one that the
caller makes in another way. All three refuse a name that is not listed.
"""

import contextlib
import dataclasses
import importlib
import threading
from collections.abc import Iterator
from typing import Any

from praxis_cudnn_attn.compat.private import Private


@dataclasses.dataclass(frozen=True)
class Change:
    """One entry of the list: which names are changed, when, and why."""

    when: str
    why: str
    names: tuple[str, ...]  # each is `module.attribute`


_IF_NEEDED = "once Praxis, Paxml or Lingvo is imported, if needed"
_SIMULATING = "while a GPU is emulated or compiled for"
_EMULATING = "while a GPU is emulated"

CUDNN = "jax._src.cudnn.fused_attention_stablehlo"  # JAX's module that calls cuDNN

CHANGES = (
    Change(
        "whenever Python starts, through praxis_cudnn_attn.pth",
        "Waits for an import of Praxis, Paxml or Lingvo, and then mends a Praxis that needs it.",
        ("sys.meta_path",),
    ),
    Change(
        _IF_NEEDED,
        "Restores names that Praxis and Paxml 1.4.0 use, and that JAX and NumPy have dropped.",
        (
            "jax.core.InconclusiveDimensionOperation",
            "jax.device_put_replicated",
            "jax.experimental.pjit.AUTO",
            "jax.lib.xla_client",
            "jax.sharding.GSPMDSharding",
            "jax.spmd_mode",
            "jax.tree_flatten",
            "jax.tree_map",
            "jax.tree_unflatten",
            "numpy.issctype",
            "numpy.unicode_",
        ),
    ),
    Change(
        _IF_NEEDED,
        "Lets pmap experiments run, now that pmap's arrays keep a leading axis.",
        (
            "praxis.py_utils._unreplicate",
            "praxis.py_utils.convert_fully_replicated_array_to_pmap_array",
        ),
    ),
    Change(
        _IF_NEEDED,
        "Lets beam search call jnp.reshape with its old argument, newshape.",
        ("praxis.decoder_utils.jnp",),
    ),
    Change(
        _IF_NEEDED,
        "Lets a circular pipeline make its variables on a mesh, without naming an axis twice.",
        ("praxis.layers.pipeline.nn",),
    ),
    Change(
        _IF_NEEDED,
        "Lets USE_FP8 call Flax's FP8 functions, which now take the FP8 dtype.",
        ("praxis.layers.injection.fp8_nvidia_gpu.fp8_ops",),
    ),
    Change(
        _IF_NEEDED,
        "Loads Lingvo's compiled ops on first use, since they need glibc 2.38.",
        ("lingvo.core.ops.gen_x_ops",),
    ),
    Change(
        "once fuse_attention is imported",
        "Lets a stack hand on a Mask. Arrays still go to Praxis's own function.",
        ("praxis.layers.transformers.compute_attention_masks_for_fprop",),
    ),
    Change(
        "while a fused model or stack is called",
        "Lets a fused layer recognise its model's mask on the far side of nn.remat.",
        ("flax.core.lift.checkpoint",),
    ),
    Change(
        "from the first use of the Triton backend on",
        "Lets JAX drop a Triton call of this package whose results nothing uses. Keeps others.",
        ("jax._src.interpreters.partial_eval.dce_rules",),
    ),
    Change(
        "while one of this package's Triton programs is compiled",
        "Keeps the program in Triton's cache on disk, which jax-triton does not use.",
        ("jax_triton.triton_lib.compile_ttir_to_ptx_inplace",),
    ),
    Change(
        "while the self-check runs a kernel on a real accelerator",
        "Sends the report of a crash to the cache, for the next start, and later ones to stderr.",
        ("faulthandler.enable",),
    ),
    Change(
        "once attention_fn is imported",
        "Lets attention_fn take a Mask, and learn the position, while a layer of Flax decodes.",
        ("flax.linen.attention.combine_masks", "flax.nnx.nn.attention.combine_masks"),
    ),
    Change(
        "while `train` runs",
        "Checks the overrides, applies --fuse and --emulate, and shortens an error.",
        ("paxml.main.run", "paxml.main.get_experiment"),
    ),
    Change(
        "while `explain` or `verify` reads an experiment",
        "Gives the experiment the device count of its own mesh.",
        ("jax.device_count", "jax.local_device_count"),
    ),
    Change(
        _SIMULATING,
        "Answers the questions that JAX puts to the GPU.",
        (
            f"{CUDNN}.check_cudnn_version",
            f"{CUDNN}.check_compute_capability",
            f"{CUDNN}.is_cuda_compute_capability_equal",
        ),
    ),
    Change(
        "while a GPU is compiled for",
        "Renames cuDNN's calls and sizes their workspace, which XLA would ask a real GPU about.",
        (f"{CUDNN}.get_custom_call_name", "jax._src.interpreters.mlir.custom_call"),
    ),
    Change(
        "from the first emulation of a GPU on",
        "Gives cuDNN's two primitives a lowering for the CPU, where they have none.",
        (f"{CUDNN}._dot_product_attention_fwd_p", f"{CUDNN}._dot_product_attention_bwd_p"),
    ),
    Change(_EMULATING, "Sends Triton programs to its interpreter.", ("jax_triton.triton_call",)),
    Change(
        "while an emulated Triton program runs",
        "Teaches Triton's interpreter a GPU's rounding, and lets it call compiled functions.",
        ("triton.runtime.interpreter.interpreter_builder",),
    ),
)


@dataclasses.dataclass(eq=False)
class _Entry:
    """A value on one of `_stacks`. Two entries are distinct even if they hold the same value."""

    value: Any


_changed_for_good: set[str] = set()
# For each name that is being replaced: its original, and then each replacement in force.
_stacks: dict[str, list[_Entry]] = {}
_lock = threading.Lock()


def made_so_far() -> list[str]:
    """Returns the names that have been changed for good in this process, in the list's order."""
    return [name for change in CHANGES for name in change.names if name in _changed_for_good]


def record(name: str) -> None:
    """Notes a lasting change that the caller makes itself, since it is not an assignment."""
    _locate(name)  # raises if it is not listed
    _changed_for_good.add(name)


def put(name: str, value: Any) -> None:
    """Sets `name`, which is `module.attribute`, to `value` for the rest of the process."""
    place = _locate(name)
    setattr(importlib.import_module(place.module), place.name, value)
    _changed_for_good.add(name)


@contextlib.contextmanager
def temporarily(name: str, value: Any) -> Iterator[None]:
    """Sets `name` to `value` inside the block. It does nothing if the name does not exist.

    Threads may enter and leave in any order. All of them see the latest replacement that is still
    in force, and the last to leave restores the original.
    """
    place = _locate(name)
    if not place.exists():
        yield
        return

    module = importlib.import_module(place.module)
    entry = _Entry(value)
    with _lock:
        stack = _stacks.setdefault(name, [_Entry(place.get())])
        stack.append(entry)
        setattr(module, place.name, value)
    try:
        yield
    finally:
        with _lock:
            stack.remove(entry)
            setattr(module, place.name, stack[-1].value)
            if len(stack) == 1:
                del _stacks[name]


def _locate(name: str) -> Private:
    """Splits a name into its module and attribute. Raises `KeyError` if it is not listed."""
    if not any(name in change.names for change in CHANGES):
        raise KeyError(f"{name} is not in CHANGES. List it there, so that `doctor` shows it.")
    module, _, attribute = name.rpartition(".")
    return Private(module, attribute)
