"""Writes the docs' generated tables: `python -m scripts.tables [support] [experiments]`."""

import collections
import dataclasses
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.backends import KERNELS
from praxis_cudnn_attn.attention.masks.mask import Mask
from praxis_cudnn_attn.attention.types import Problem
from praxis_cudnn_attn.simulation import compile_only as devices
from praxis_cudnn_attn.tools.cli import display
from scripts import stock_experiments

DOCS = Path(__file__).resolve().parent.parent / "docs"

_TOKENS = stock_experiments.TOKENS
_CPU = devices.Target("cpu", "cpu")
_TARGETS = (*(devices.chip_target(chip, "compiled") for chip in devices.CHIPS), _CPU)
_HOMES = {"cudnn": "h100", "mosaic": "h100", "splash": "v6e", "blockwise": "h100"}

_IDS: Any = jax.ShapeDtypeStruct((1, _TOKENS), jnp.int32)
_FLAGS: Any = jax.ShapeDtypeStruct((1, _TOKENS), bool)
_SQUARE: Any = jax.ShapeDtypeStruct((1, 1, _TOKENS, _TOKENS), bool)
_MASKS = {
    "none": Mask(),
    "causal": Mask(causal=True),
    "causal, packed or padded": Mask(causal=True, segment_ids=_IDS),
    "bidirectional or cross, packed or padded": Mask(segment_ids=_IDS),
    "prefix LM": Mask(causal=True, segment_ids=_IDS, prefix=_FLAGS),
    "causal window": Mask(causal=True, window=(1023, None)),
    "window on both sides": Mask(window=(64, 64)),
    "a T×S array, as a lone layer gets": Mask(dense=_SQUARE),
}
_FEATURES: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "float16": {"dtype": jnp.dtype(jnp.float16)},
    "float32": {"dtype": jnp.dtype(jnp.float32)},
    "logit cap": {"logit_cap": 50.0},
    "extra logit": {"extra_logit": 0.0},
    "relative bias": {"has_bias": True},
    "grouped heads": {"kv_heads": 2},
    "head size 256": {"head_dim": 256},
    "head size 512": {"head_dim": 512},
    "attention dropout": {"dropout_rate": 0.1},
}


def _problem(target: devices.Target, **changes: Any) -> Problem:
    sizes = 1, _TOKENS, _TOKENS, 16, 16, 128
    packed = Problem(target, *sizes, jnp.dtype(jnp.bfloat16), Mask(causal=True, segment_ids=_IDS))
    return dataclasses.replace(packed, **changes)


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows))


def support() -> str:
    cases = _FEATURES | {f"mask: {name}": {"mask": mask} for name, mask in _MASKS.items()}
    homes = {name: devices.chip_target(chip, "compiled") for name, chip in _HOMES.items()}
    chosen = (
        [name, *(selection.choose(_problem(on, **case), "auto").backend for on in _TARGETS)]
        for name, case in cases.items()
    )
    declined = (
        [backend, name, refusal.reason, refusal.remedy, "yes" if refusal.changes_maths else "no"]
        for backend, kernel in KERNELS.items()
        for name, case in cases.items()
        if (refusal := kernel.why_not(_problem(homes[backend], **case)))
    )

    def form(backend: str, mask: Mask) -> str:
        problem, kernel = _problem(homes[backend], mask=mask), KERNELS[backend]
        return "declines" if kernel.why_not(problem) else kernel.describe(problem)

    native = "cudnn", "mosaic", "splash"
    forms = ([name, *(form(one, mask) for one in native)] for name, mask in _MASKS.items())
    return f"""\
# Support

`make tables` writes this page from the backends' own answers. Each row changes one thing about a
packed causal batch in bfloat16, with {_TOKENS:,} tokens and 16 heads of 128.

## What `auto` chooses

{_table(["", *(target.name for target in _TARGETS)], chosen)}

## How the mask reaches the kernel

On H100 and v6e. `blockwise` takes every mask, and skips the tiles that it empties.

{_table(["Mask", *native], forms)}

## Why a backend declines

{_table(["Backend", "Case", "Reason", "Remedy", "Remedy changes the maths"], declined)}
"""


def experiments() -> str:
    rows, totals = [], collections.Counter[str]()
    with display.progress() as say:
        for name, experiment in stock_experiments.classes().items():
            say(name)
            config = stock_experiments.read(experiment)
            found = stock_experiments.survey(config)
            if found.warnings or not found.same_variables:
                sys.exit(f"{name} does not convert cleanly: {found}")
            backend = ", ".join(sorted({group.backend for group in found.layers}))
            forms = ", ".join(sorted({group.form for group in found.layers}))
            dtype = str(config.task.model.fprop_dtype)
            rows.append([f"`{name}`", dtype, backend, forms])
            totals[f"{dtype} on `{backend}`"] += 1
            jax.clear_caches()
    summary = ", ".join(f"{count} in {what}" for what, count in totals.most_common())
    return f"""\
# Paxml's stock experiments

`make tables` writes this page. It converts each experiment in Paxml's `lm_cloud.py`, `c4.py` and
`nvidia.py` that builds and has attention. It traces each for its own mesh of H100s, with rows of
{_TOKENS:,} tokens, and checks that the variables are stock's. Nothing runs.

All {len(rows)} convert: {summary}.

{_table(["Experiment", "dtype", "Backend", "Mask form"], rows)}
"""


if __name__ == "__main__":
    for page in sys.argv[1:] or ("support", "experiments"):
        text = {"support": support, "experiments": experiments}[page]()
        (DOCS / f"{page}.md").write_text(text, encoding="utf-8")
