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
    """What cuDNN made of one call. A fault fails the run, and a remark is only printed."""

    chip: str
    kind: str
    fault: str = ""
    remark: str = ""


def fault_in(gpu: Gpu, call: Form | GraphCall, *, check_jax_workspace: bool = False) -> str:
    """Says why cuDNN refuses a call, or does not run it as we expect. Empty if all is well.

    The workspace of one of JAX's calls is checked only on request, since that builds its plans.
    """
    try:
        if isinstance(call, GraphCall):
            return _fault_in_a_graph(gpu, call)
        graph = _supported_graph(gpu, call)
    except RefusedError as error:
        return " ".join(str(error).split())
    if not (check_jax_workspace and call.backward):
        return ""

    graph.build_plans()
    needed = graph.get_workspace_size()
    ours = _our_workspace_bytes(gpu, call)
    is_close = math.isclose(needed, ours, rel_tol=_TOLERANCE)
    return "" if is_close else f"needs {needed:,} bytes, and we count {ours:,}"


def _fault_in_a_graph(gpu: Gpu, call: GraphCall) -> str:
    """Checks the workspace of one of our own graphs and, if it has a cap, its engine."""
    plan = absent_gpu.plan_for(call.description, gpu)
    if plan.workspace > call.workspace:
        return f"needs {plan.workspace:,} bytes, and gets {call.workspace:,}"
    if call.with_flags:
        tuned = absent_gpu.plan_for(call.with_flags, gpu).engine
        same_engine = plan.engine if call.backward else _ENGINE_FOR_FLAGS.get(plan.engine)
        if tuned not in (plan.engine, same_engine):
            return f"gets {plan.engine}, and the same mask as flags gets {tuned}"
    return ""


def _remark_on_knobs(gpu: Gpu, call: Form | GraphCall) -> str:
    """Says if a capped graph gets other knobs than the same mask as flags. Empty otherwise.

    That is no fault, since cuDNN may rightly tile a cap's extra work in another way.
    """
    if not (isinstance(call, GraphCall) and call.with_flags):
        return ""
    ours = absent_gpu.plan_for(call.description, gpu).knobs
    tuned = absent_gpu.plan_for(call.with_flags, gpu).knobs
    return "" if ours == tuned else f"has the knobs {ours}, and as flags {tuned}"


def _our_workspace_bytes(gpu: Gpu, form: Form) -> int:
    batch, q_len, kv_len, heads, kv_heads, head_dim, _ = form.sizes
    return batch * workspace.bytes_for_each_sequence(
        gpu.capability,
        q_len=q_len,
        kv_len=kv_len,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        bias_gradient=form.bias_gradient,
    )


def _supported_graph(gpu: Gpu, form: Form) -> Any:
    """Builds one of JAX's calls as a cuDNN graph. Raises `RefusedError` if it is not supported."""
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
    """Adds the forward or the backward pass of this call to the graph."""
    batch, q_len, kv_len, heads, kv_heads, head_dim, _ = form.sizes
    queries = [batch, heads, q_len, head_dim]
    keys = [batch, kv_heads, kv_len, head_dim]

    def as_rows(tensor: Any, dim: list[int]) -> Any:
        """Lays a tensor out as `[B,T,N,H]` in memory. In `dim`, cuDNN names N before T."""
        _, count, length, size = dim
        return tensor.set_dim(dim).set_stride([length * count * size, size, count * size, 1])

    def rows(dim: list[int]) -> Any:
        return as_rows(_add_tensor(graph, dim), dim)

    def lengths() -> Any:
        return _add_tensor(graph, [batch, 1, 1, 1]).set_data_type(cudnn.data_type.INT32)

    inputs = rows(queries), rows(keys), rows(keys)
    settings = {
        "attn_scale": 1 / math.sqrt(head_dim),
        "use_causal_mask": form.causal,
        "sliding_window_length": form.window,
    }
    if form.padded:
        settings |= {"use_padding_mask": True, "seq_len_q": lengths(), "seq_len_kv": lengths()}
    if form.bias:
        settings["bias"] = _add_tensor(graph, form.bias)
        if form.bias_gradient:
            settings["dBias"] = _add_tensor(graph, form.bias)

    stats_dim = [batch, heads, q_len, 1]
    if form.backward:
        stats = _add_tensor(graph, stats_dim).set_data_type(cudnn.data_type.FLOAT)
        grads = graph.sdpa_backward(*inputs, rows(queries), rows(queries), stats, **settings)
        for dim, grad in zip((queries, keys, keys), grads, strict=True):
            as_rows(grad, dim).set_output(True)
    else:
        out, stats = graph.sdpa(*inputs, generate_stats=True, **settings)
        as_rows(out, queries).set_output(True)
        stats.set_dim(stats_dim).set_stride(_row_major_strides(stats_dim))
        stats.set_data_type(cudnn.data_type.FLOAT).set_output(True)


def _add_tensor(graph: Any, dim: Sequence[int]) -> Any:
    """Adds a tensor with row-major strides to the graph."""
    return graph.tensor(list(dim), _row_major_strides(dim))


def _row_major_strides(dim: Sequence[int]) -> list[int]:
    return [math.prod(dim[axis + 1 :]) for axis in range(len(dim))]


def ask(chip: str, sizes: Sizes) -> list[Answer]:
    """Asks cuDNN about each call that inputs of these sizes can lead to, and about the control."""
    jax.config.update("jax_platforms", "cpu")
    gpu = GPUS[chip]
    answers = []
    if not fault_in(gpu, _CONTROL):
        answers.append(Answer(chip, "control", f"{chip}: cuDNN should refuse {_CONTROL}."))
    for call, options in collect(chip, sizes).items():
        heading = f"{chip}: {call}\n  of {sizes} {options}\n  "
        answer = Answer(chip, call.kind)
        fault = fault_in(gpu, call, check_jax_workspace=sizes in SIZES[:2])
        if fault:
            answer.fault = heading + fault
        else:
            remark = _remark_on_knobs(gpu, call)
            answer.remark = heading + remark if remark else ""
        answers.append(answer)
    return answers


def _print_table(answers: list[Answer], chips: Sequence[str]) -> None:
    """Prints how many calls of each kind were accepted on each chip."""

    def tally(chip: str, kind: str) -> str:
        sent = [
            answer for answer in answers if answer.chip == chip and kind in (answer.kind, "all")
        ]
        accepted = [answer for answer in sent if not answer.fault]
        return f"{len(accepted)} of {len(sent)}" if sent else "not sent"

    kinds = [*sorted({answer.kind for answer in answers}), "all"]
    display.table(
        f"Calls that cuDNN {cudnn.backend_version_string()} accepts, forward and backward",
        ["Form", *chips],
        [[kind, *(tally(chip, kind) for chip in chips)] for kind in kinds],
    )


def _ask_in_parallel(chips: Sequence[str], all_sizes: Sequence[Sizes]) -> list[Answer]:
    questions = list(itertools.product(chips, all_sizes))
    answers = []
    spawn = multiprocessing.get_context("spawn")
    with (
        display.progress() as say,
        concurrent.futures.ProcessPoolExecutor(mp_context=spawn) as pool,
    ):
        results = pool.map(ask, *zip(*questions, strict=True))
        for (chip, sizes), result in zip(questions, results, strict=True):
            say(f"{chip}: {sizes}")
            answers += result
    return answers


def main() -> int:
    """Prints cuDNN's answers, and returns 1 if any is a fault."""
    parser = argparse.ArgumentParser("python -m scripts.ask_cudnn", description=__doc__)
    parser.add_argument("--chip", choices=GPUS, help="only this one")
    parser.add_argument("--sizes", type=int, help=f"only the first so many of the {len(SIZES)}")
    options = parser.parse_args()
    chips = [options.chip] if options.chip else list(GPUS)

    answers = _ask_in_parallel(chips, SIZES[: options.sizes])
    _print_table(answers, chips)
    remarks = [answer.remark for answer in answers if answer.remark]
    print("\n".join(remarks) or "Each capped plan has the knobs of the same mask as flags.")

    faults = [answer.fault for answer in answers if answer.fault]
    if not any(answer.kind.startswith("graph") for answer in answers):
        faults.append("Expected the traces to hold graphs. Run `praxis-cudnn-attn doctor`.")
    print("\n".join(faults) or "Head size 512, the control, was refused on every chip.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
