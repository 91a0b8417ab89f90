"""Times other tile sizes for each Triton program, and prints the best for `tiles.py`.

`python -m scripts.tune_triton [--seconds 150]`. It needs a GPU. A tiling is timed only if it fits
the chip and gives the present one's results. The likeliest go first, in case time runs out.
"""

import argparse
import concurrent.futures
import dataclasses
import itertools
import math
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn.attention.backends.triton import tiles
from praxis_cudnn_attn.attention.backends.triton.kernel import TritonKernel
from praxis_cudnn_attn.attention.backends.triton.spec import Tiling
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.attention.types import Formula, Operands, Problem, Saved
from praxis_cudnn_attn.tools import timing
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS, Workload

PROGRAMS = tiles.Tilings._fields[:3]
_AT_A_TIME = 8  # compiled side by side


@dataclasses.dataclass
class Trial:
    """One program on one workload's data."""

    workload: Workload
    program: str

    def __post_init__(self) -> None:
        work = self.workload
        sizes = work.batch, work.tokens, work.tokens
        shape = work.batch, work.tokens, work.heads, work.head_dim
        ids = jnp.asarray(work.segment_ids(work.tokens))
        mask = analysis.analysed(work.mask(ids, ids), sizes)
        query, key, value, d_out = jax.random.normal(jax.random.key(0), (4, *shape), work.dtype)
        self.problem = Problem(
            current_target(), *sizes, work.heads, work.heads, work.head_dim, jnp.dtype(work.dtype),
            Mask(), formula=Formula(work.head_dim**-0.5, work.logit_cap),
        )  # fmt: skip
        self.tilings, operands = tiles.for_problem(self.problem), Operands(query, key, value)
        result = jax.jit(lambda *x: TritonKernel(self.problem, x[0], self.tilings).forward(x[1]))
        out, lse = result(mask, operands)
        self.arguments = mask, operands, Saved(out, lse, d_out)

    def compiled(self, tiling: Tiling) -> Any:
        def run(mask: Mask, operands: Operands, saved: Saved) -> Any:
            kernel = TritonKernel(
                self.problem, mask, self.tilings._replace(**{self.program: tiling})
            )
            if self.program == "forward":
                return kernel.forward(operands)
            grads = kernel.backward(operands, saved)
            return grads[:1] if self.program == "query_gradient" else grads[1:3]

        with self.problem.target.in_force():
            return jax.jit(run).lower(*self.arguments).compile()

    def alternatives(self) -> list[Tiling]:
        present: Tiling = getattr(self.tilings, self.program)
        twice = (False, True) if self.program == "key_gradients" else (False,)
        every = itertools.product((64, 128), (32, 64, 128), (4, 8), (2, 3, 4), twice)
        return sorted(map(Tiling._make, every), key=lambda one: _distance(one, present))

    def timings(self, deadline: float) -> Iterator[tuple[float, Tiling]]:
        """In seconds. The present tiling comes first."""
        present = getattr(self.tilings, self.program)
        wanted = self.compiled(present)(*self.arguments)
        candidates = dict.fromkeys([present, *self.alternatives()])
        with concurrent.futures.ThreadPoolExecutor(_AT_A_TIME) as pool:
            for group in itertools.batched(candidates, _AT_A_TIME):
                for tiling, future in [(one, pool.submit(self.compiled, one)) for one in group]:
                    try:
                        yield self._seconds(future.result(), wanted), tiling
                    except Exception as error:  # Triton and the driver raise many kinds
                        print(f"  {tiling}: {str(error).splitlines()[0][:120]}")
                if time.monotonic() > deadline:
                    return

    def _seconds(self, compiled: Any, wanted: Any) -> float:
        for got, reference in zip(compiled(*self.arguments), wanted, strict=True):
            got, reference = (np.asarray(one, np.float32) for one in (got, reference))
            if not np.linalg.norm(got - reference) <= 0.02 * np.linalg.norm(reference):
                raise ValueError("WRONG RESULT")
        return timing.median_seconds(lambda: compiled(*self.arguments), budget_seconds=0.05)


def _distance(a: Tiling, b: Tiling) -> float:
    return sum(abs(math.log2((1 + x) / (1 + y))) for x, y in zip(a, b, strict=True))


def sweep(workloads: list[Workload], seconds: float) -> None:
    start, trials = time.monotonic(), list(itertools.product(workloads, PROGRAMS))
    for number, (workload, program) in enumerate(trials, 1):
        found = list(Trial(workload, program).timings(start + seconds * number / len(trials)))
        print(f"{workload.name}, heads of {workload.head_dim}, {program}: {len(found)} timed")
        for label, (taken, tiling) in (
            ("now", found[0]),
            *(("best", x) for x in sorted(found)[:3]),
        ):
            print(f"  {label:4} {1000 * taken:7.3f} ms  {tiling}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=150, help="roughly how long to take")
    parser.add_argument("--workloads", default="kernel-cappedweb-8k,kernel-float32-2k")
    parser.add_argument("--head-sizes", type=int, nargs="+", default=[128])
    options = parser.parse_args()
    if current_target().platform != "cuda":
        sys.exit("Tuning needs an NVIDIA GPU, and JAX found none.")
    chosen = itertools.product(options.workloads.split(","), options.head_sizes)
    print(f"Run on {current_target()}.")
    sweep(
        [dataclasses.replace(WORKLOADS[name], head_dim=size) for name, size in chosen],
        options.seconds,
    )


if __name__ == "__main__":
    main()
