"""Reads a compiled program."""

import collections
import re
from typing import NamedTuple

from jax.stages import Compiled

KERNEL = re.compile(
    r'custom_call_target="(__cudnn\$fmha\w+|praxis_cudnn_attention_graph'
    r"|tpu_custom_call|triton(?=_kernel_call))"
)
_COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
_WORKSPACE = re.compile(
    r'u8\[(\d+)\]\S*\) custom-call\(.*"(?:praxis_cudnn_attention|__cudnn\$fmha)'
)

GIB = 2**30


class Memory(NamedTuple):
    """Bytes on each device."""

    temporary: int  # with the workspace
    total: int  # with the arguments and results too
    workspace: int  # cuDNN's largest


def memory(compiled: Compiled) -> Memory:
    """XLA's plan."""
    sizes = compiled.memory_analysis()
    assert sizes is not None
    workspace = max(map(int, _WORKSPACE.findall(compiled.as_text() or "")), default=0)
    temporary = sizes.temp_size_in_bytes
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return Memory(temporary, sizes.argument_size_in_bytes + temporary + results, workspace)


def kernels(compiled: Compiled) -> dict[str, int]:
    """The attention kernels in the program's text. Of a conditional's branches, one runs."""
    names = KERNEL.findall(compiled.as_text() or "")
    return dict(
        collections.Counter(name.removeprefix("__cudnn$").removeprefix("praxis_") for name in names)
    )


def collectives(compiled: Compiled) -> dict[str, int]:
    return dict(collections.Counter(_COLLECTIVE.findall(compiled.as_text() or "")))


def control_flow(compiled: Compiled) -> dict[str, int]:
    """The loops and conditionals, at each of which a GPU's host may have to wait."""
    return dict(
        collections.Counter(re.findall(r" (while|conditional)\(", compiled.as_text() or ""))
    )
