"""Writes the docs' generated pages: `python -m scripts.tables [PAGE …]`."""

import collections
import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from praxis_cudnn_attn.attention import backend_list, backends, selection
from praxis_cudnn_attn.attention.functions import pairwise
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.options import Options
from praxis_cudnn_attn.attention.selection import Caller
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.attention.types import Formula, Problem, Refusal
from praxis_cudnn_attn.layers.base import REMEDIES
from praxis_cudnn_attn.simulation import chips, targets
from praxis_cudnn_attn.tools.cli import display
from scripts import api_page, stock_experiments

DOCS = Path(__file__).resolve().parent.parent / "docs"

_TOKENS = stock_experiments.TOKENS
_CPU = Target("cpu", "cpu")
_TARGETS = (*(targets.simulated(chip, "compiled") for chip in chips.CHIPS), _CPU)
_HOMES = {"cuda": "h100", "tpu": "v6e", None: "h100"}  # the chip on which a backend is described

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
_ALIBI, _ = pairwise.trace_and_split(lambda score, b, h, q, kv: score - abs(q - kv), (1, 1, 2, 2))
_FEATURES: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "float16": {"dtype": jnp.dtype(jnp.float16)},
    "float32": {"dtype": jnp.dtype(jnp.float32)},
    "logit cap": {"formula": Formula(logit_cap=50.0)},
    "logit cap, and bias as an array": {"formula": Formula(logit_cap=50.0), "has_bias": True},
    "extra logit": {"formula": Formula(has_extra_logit=True)},
    "relative bias or ALiBi": {"has_compact_bias": True, "formula": Formula(score_function=_ALIBI)},
    "a score function": {"formula": Formula(score_function=_ALIBI)},
    "bias as an array": {"has_bias": True},
    "keys of 192, values of 128": {"head_dim": 192, "value_dim": 128},
    "grouped heads": {"kv_heads": 2},
    "head size 256": {"head_dim": 256},
    "head size 512": {"head_dim": 512},
    "attention dropout": {"formula": Formula(dropout_rate=0.1)},
}


def _problem(target: Target, **changes: Any) -> Problem:
    sizes = 1, _TOKENS, _TOKENS, 16, 16, 128
    packed = Problem(target, *sizes, jnp.dtype(jnp.bfloat16), Mask(causal=True, segment_ids=_IDS))
    return dataclasses.replace(packed, **changes)


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows))


def support() -> str:
    cases = _FEATURES | {f"mask: {name}": {"mask": mask} for name, mask in _MASKS.items()}
    layer = Caller(remedies=REMEDIES)
    native = [name for name, backend in backends.every().items() if backend.platform]
    chosen = (
        [name, *(selection.choose(_problem(on, **case), layer).expected_backend for on in _TARGETS)]
        for name, case in cases.items()
    )

    def at_home(backend: str, **case: Any) -> Problem:
        home = targets.simulated(_HOMES[backends.get(backend).platform], "compiled")
        return _problem(home, options=Options(backend), **case)

    def refusals(name: str, **case: Any) -> list[Refusal]:
        backend = backends.get(name)
        return backend.refusals(backend.as_received(at_home(name, **case)))

    declined = (
        [backend, name, one.reason, one.remedy or "", "yes" if one.changes_maths else "no"]
        for backend in backend_list.NAMES
        for name, case in cases.items()
        for one in map(layer.reworded, refusals(backend, **case))
    )

    def form(backend: str, mask: Mask) -> str:
        try:
            return selection.choose(at_home(backend, mask=mask), layer).form
        except selection.BackendError:
            return "declines"

    forms = ([name, *(form(one, mask) for one in native)] for name, mask in _MASKS.items())
    return f"""\
# Support

`make tables` writes this page from the backends' own answers. Each row changes one thing about a
packed causal batch in bfloat16, with {_TOKENS:,} tokens and 16 heads of 128.

## What `auto` chooses

{_table(["", *(target.name for target in _TARGETS)], chosen)}

## How the mask reaches the kernel

On H100 and v6e, for a backend that is asked for by name. `blockwise` takes every mask, and skips
empty tiles.

{_table(["Mask", *native], forms)}

## Why a backend declines

The remedies are a Praxis layer's. The plain function gives them in terms of its own arguments.

{_table(["Backend", "Case", "Reason", "Remedy", "Remedy changes the maths"], declined)}
"""


def experiments() -> str:
    groups = collections.defaultdict(list)
    with display.progress() as say:
        for name, experiment in stock_experiments.classes().items():
            say(name)
            config = stock_experiments.read(experiment)
            found = stock_experiments.survey(config)
            if found.warnings or not found.same_variables:
                sys.exit(f"{name} does not convert cleanly: {found}")
            backend = ", ".join(sorted({group.backend for group in found.layers}))
            reasons = {
                one.reason
                for group in found.layers
                for one in group.declined
                if one.backend == "cudnn"
            }
            dtype = str(config.task.model.fprop_dtype)
            others = found.backends_on("b200"), found.backends_on("a100")
            cast = found.backends_on("h100", "bfloat16")
            groups[dtype, backend, *others, cast, "; ".join(sorted(reasons))].append(name)
            jax.clear_caches()
    rows = (
        [str(len(names)), *key, f"`{min(names, key=len)}`"]
        for key, names in sorted(groups.items(), key=lambda group: -len(group[1]))
    )
    chips = ["H100", "B200", "A100", "H100, with `attention_dtype=bfloat16`"]
    return f"""\
# Paxml's stock experiments

`make tables` writes this page. It converts each experiment in Paxml's `lm_cloud.py`, `c4.py` and
`nvidia.py` that builds and has attention. It traces each for its own mesh of H100s, with rows of
{_TOKENS:,} tokens, and checks that the variables are stock's. Nothing runs.

All {sum(map(len, groups.values()))} convert. `explain` gives the details for any one of them.
[Backends](backends.md#what-auto-chooses) says why packed web text gets Triton on a B200 or an A100.

{_table(["Experiments", "dtype", *chips, "Why not cuDNN on H100", "For example"], rows)}
"""


def hardware(folder: Path = DOCS / "hardware") -> str:
    records = [json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))]
    rows = [
        [
            f"{one['count']} × {one['card']}",
            one["date"],
            one["versions"],
            one["what"],
            ", ".join(f"{count} {outcome}" for outcome, count in sorted(one["results"].items())),
        ]
        for one in records
    ]
    columns = ["Hardware", "Date", "Versions", "What ran", "Results"]
    return f"""\
# What has run on real hardware

`make test-gpu` runs the conformance suite on the real kernels, and the mesh tests too if there are
several GPUs. It leaves a record in `docs/hardware/`, from which `make tables` writes this page. The
[GPU run](contributing.md#on-a-gpu) checks each kernel against ordinary attention in float32.

{_table(columns, rows or [["none", "", "", "", ""]])}
"""


if __name__ == "__main__":
    pages = {
        "api": api_page.text, "support": support, "hardware": hardware, "experiments": experiments,
    }  # fmt: skip
    for page in sys.argv[1:] or pages:
        (DOCS / f"{page}.md").write_text(pages[page](), encoding="utf-8")
