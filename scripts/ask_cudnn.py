"""Asks cuDNN about each call that the package sends it. Needs g++, and no GPU.

For a graph of ours, the real handler builds the plan, whose workspace must fit the one that we give
it. A capped plan must also have the engine that the same mask gets as flags, since a mask that is
only respelt can send a chip to an older generation's. JAX's calls are rebuilt as XLA builds them,
in `stream_executor/cuda/cuda_dnn.cc`.
"""

import argparse
import concurrent.futures
import dataclasses
import itertools
import json
import math
import multiprocessing
import sys
from collections.abc import Sequence
from typing import Any

import cudnn
import jax

from praxis_cudnn_attn.attention.backends.cudnn import workspace
from praxis_cudnn_attn.simulation.chips import GPUS, Gpu
from praxis_cudnn_attn.tools.cli import display
from scripts import absent_gpu
from scripts.absent_gpu import RefusedError
from scripts.cudnn_forms import SIZES, Form, GraphCall, Sizes, collect

# If cuDNN accepts this, its answers mean nothing.
_CONTROL = Form(backward=True, sizes=Sizes(2, 512, 512, 4, 4, 512))
# Our figure for JAX's calls only informs reports. XLA asks cuDNN itself.
_TOLERANCE = 0.01
# cuDNN numbers the forward engines of Ampere, Hopper and Blackwell twice: for a graph that is
# spelt out, as a capped one is, and for one of flags.
_ENGINE_FOR_FLAGS = {"eng1": "eng8", "eng2": "eng9", "eng3": "eng10"}


@dataclasses.dataclass
class Answer:
    chip: str
    kind: str
    fault: str = ""
    remark: str = ""


def fault_in(gpu: Gpu, call: Form | GraphCall, *, builds_jax_s: bool = False) -> str:
    """Empty if cuDNN takes the call, with the workspace that we expect."""
    try:
        if isinstance(call, GraphCall):
            return _fault_in_a_graph(gpu, call)
        graph = _checked(gpu, call)
    except RefusedError as error:
        return " ".join(str(error).split())
    if not (builds_jax_s and call.backward):
        return ""
    graph.build_plans()
    needed, ours = graph.get_workspace_size(), _our_figure(gpu, call)
    is_close = math.isclose(needed, ours, rel_tol=_TOLERANCE)
    return "" if is_close else f"needs {needed:,} bytes, and we count {ours:,}"


def _fault_in_a_graph(gpu: Gpu, call: GraphCall) -> str:
    plan = absent_gpu.plan_for(call.description, gpu)
    if plan.workspace > call.workspace:
        return f"needs {plan.workspace:,} bytes, and gets {call.workspace:,}"
    if call.with_flags:
        tuned = absent_gpu.plan_for(call.with_flags, gpu).engine
        same_engine = plan.engine if call.backward else _ENGINE_FOR_FLAGS.get(plan.engine)
        if tuned not in (plan.engine, same_engine):
            return f"gets {plan.engine}, and the same mask as flags gets {tuned}"
    return ""


def _other_knobs(gpu: Gpu, call: Form | GraphCall) -> str:
    """They are no fault, since cuDNN may rightly tile a cap's extra work in another way."""
    if not (isinstance(call, GraphCall) and call.with_flags):
        return ""
    ours, tuned = (
        absent_gpu.plan_for(one, gpu).knobs for one in (call.description, call.with_flags)
    )
    return "" if ours == tuned else f"has the knobs {ours}, and as flags {tuned}"


def _our_figure(gpu: Gpu, form: Form) -> int:
    batch, q_len, kv_len, heads, kv_heads, head_dim, _ = form.sizes
    return batch * workspace.bytes_for_each_sequence(
        gpu.capability, q_len=q_len, kv_len=kv_len, heads=heads, kv_heads=kv_heads,
        head_dim=head_dim, bias_gradient=form.bias_gradient,
    )  # fmt: skip


def _checked(gpu: Gpu, form: Form) -> Any:
    absent_gpu.load_stub_driver()
    types = {"bfloat16": cudnn.data_type.BFLOAT16, "float16": cudnn.data_type.HALF}
    graph = cudnn.pygraph(
        io_data_type=types[form.sizes.dtype],
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        sm_version=absent_gpu.sm_version(gpu),
        device_property=cudnn.create_device_properties(json.dumps(absent_gpu.properties(gpu))),
    )
    _add_attention(graph, form)
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A])
        graph.check_support()
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        raise RefusedError(str(error)) from error
    return graph


def _add_attention(graph: Any, form: Form) -> None:
    batch, q_len, kv_len, heads, kv_heads, head_dim, _ = form.sizes
    queries, keys = [batch, heads, q_len, head_dim], [batch, kv_heads, kv_len, head_dim]

    def as_rows(tensor: Any, dim: list[int]) -> Any:
        """`[B,T,N,H]` in memory, where cuDNN names N before T."""
        _, count, length, size = dim
        return tensor.set_dim(dim).set_stride([length * count * size, size, count * size, 1])

    def rows(dim: list[int]) -> Any:
        return as_rows(_dense(graph, dim), dim)

    def lengths() -> Any:
        return _dense(graph, [batch, 1, 1, 1]).set_data_type(cudnn.data_type.INT32)

    inputs = rows(queries), rows(keys), rows(keys)
    settings = {
        "attn_scale": 1 / math.sqrt(head_dim),
        "use_causal_mask": form.causal,
        "sliding_window_length": form.window,
    }
    if form.padded:
        settings |= {"use_padding_mask": True, "seq_len_q": lengths(), "seq_len_kv": lengths()}
    if form.bias:
        settings["bias"] = _dense(graph, form.bias)
        if form.bias_gradient:
            settings["dBias"] = _dense(graph, form.bias)

    stats_dim = [batch, heads, q_len, 1]
    if form.backward:
        stats = _dense(graph, stats_dim).set_data_type(cudnn.data_type.FLOAT)
        grads = graph.sdpa_backward(*inputs, rows(queries), rows(queries), stats, **settings)
        for dim, grad in zip((queries, keys, keys), grads, strict=True):
            as_rows(grad, dim).set_output(True)
    else:
        out, stats = graph.sdpa(*inputs, generate_stats=True, **settings)
        as_rows(out, queries).set_output(True)
        stats.set_dim(stats_dim).set_stride(_row_major(stats_dim))
        stats.set_data_type(cudnn.data_type.FLOAT).set_output(True)


def _dense(graph: Any, dim: Sequence[int]) -> Any:
    return graph.tensor(list(dim), _row_major(dim))


def _row_major(dim: Sequence[int]) -> list[int]:
    return [math.prod(dim[axis + 1 :]) for axis in range(len(dim))]


def ask(chip: str, sizes: Sizes) -> list[Answer]:
    jax.config.update("jax_platforms", "cpu")
    answers = []
    if not fault_in(GPUS[chip], _CONTROL):
        answers.append(Answer(chip, "control", f"{chip}: cuDNN should refuse {_CONTROL}."))
    for call, options in collect(chip, sizes).items():
        fault = fault_in(GPUS[chip], call, builds_jax_s=sizes in SIZES[:2])
        remark = "" if fault else _other_knobs(GPUS[chip], call)
        which = f"{chip}: {call}\n  of {sizes} {options}\n  "
        answers.append(Answer(chip, call.kind, fault and which + fault, remark and which + remark))
    return answers


def _report(answers: list[Answer], chips: Sequence[str]) -> None:
    def tally(chip: str, kind: str) -> str:
        sent = [one for one in answers if one.chip == chip and kind in (one.kind, "all")]
        return f"{sum(not one.fault for one in sent)} of {len(sent)}" if sent else "not sent"

    kinds = [*sorted({one.kind for one in answers}), "all"]
    display.table(
        f"Calls that cuDNN {cudnn.backend_version_string()} accepts, forward and backward",
        ["Form", *chips],
        [[kind, *(tally(chip, kind) for chip in chips)] for kind in kinds],
    )


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.ask_cudnn", description=__doc__)
    parser.add_argument("--chip", choices=GPUS, help="only this one")
    parser.add_argument("--sizes", type=int, help=f"only the first so many of the {len(SIZES)}")
    options = parser.parse_args()
    chips = [options.chip] if options.chip else list(GPUS)
    asked, answers = list(itertools.product(chips, SIZES[: options.sizes])), []
    with (
        display.progress() as say,
        concurrent.futures.ProcessPoolExecutor(None, multiprocessing.get_context("spawn")) as pool,
    ):
        for (chip, sizes), found in zip(
            asked, pool.map(ask, *zip(*asked, strict=True)), strict=True
        ):
            say(f"{chip}: {sizes}")
            answers += found
    _report(answers, chips)
    remarks = [one.remark for one in answers if one.remark]
    print("\n".join(remarks) or "Each capped plan has the knobs of the same mask as flags.")
    faults = [one.fault for one in answers if one.fault]
    if not any(one.kind.startswith("graph") for one in answers):
        faults.append("Expected the traces to hold graphs. Run `praxis-cudnn-attn doctor`.")
    print("\n".join(faults) or "Head size 512, the control, was refused on every chip.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
