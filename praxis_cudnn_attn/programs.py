"""Reads a compiled program."""

import collections
import re
from typing import NamedTuple

from jax.stages import Compiled

_KERNEL = re.compile(r'custom_call_target="(__cudnn\$fmha\w+|mosaic_gpu\w*|tpu_custom_call)')
_COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


class Memory(NamedTuple):
    """Bytes on each device. cuDNN's workspace counts only if compiled on a real GPU."""

    temporary: int
    total: int  # with the arguments and results


def memory(compiled: Compiled) -> Memory:
    sizes = compiled.memory_analysis()
    assert sizes is not None
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    total = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + results
    return Memory(sizes.temp_size_in_bytes, total)


def kernels(compiled: Compiled) -> dict[str, int]:
    """The attention kernels in the program's text. Of a conditional's branches, one runs."""
    names = _KERNEL.findall(compiled.as_text() or "")
    return dict(collections.Counter(name.removeprefix("__cudnn$") for name in names))


def collectives(compiled: Compiled) -> dict[str, int]:
    return dict(collections.Counter(_COLLECTIVE.findall(compiled.as_text() or "")))
