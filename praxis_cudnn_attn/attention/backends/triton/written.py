"""Makes the Triton functions whose source depends on the call, and so is written while tracing."""

import functools
import hashlib
import linecache
import textwrap
from typing import Any

import triton
from triton.language.extra.cuda import libdevice

from praxis_cudnn_attn.attention.backends.triton import addressing, logits, operations, passes


def pairwise_function(body: str) -> Any:
    """Returns the Triton function whose body `translate` wrote.

    Triton's caches know a function by its name, so the name holds a hash of the body.
    """
    name = f"pairwise_{_digest(body)}"
    return _function(name, "score, d_logit, at, q, kv, spec: tl.constexpr", body)


def entry_program(name: str, inputs: dict[str, Any], result_count: int) -> Any:
    """Returns a Triton program that gathers its pointers into an `Arrays`, and runs a pass.

    The program is written for each call, because jax-triton passes only a flat list of arrays, and
    a call has any number of terms. Its parameters are the leaves of `inputs`, and then the results.

    Args:
      name: The name of a program in `passes`.
      inputs: The arrays that the call has, by the names of the fields of `addressing.Arrays`.
      result_count: How many arrays the pass writes.
    """
    # Any pointer can stand for an array that the call lacks, and every call has `start`.
    fields = dict.fromkeys(addressing.Arrays._fields, "start")
    fields["terms"] = "()"

    parameters = []
    for field, value in inputs.items():
        if isinstance(value, tuple):
            names = [f"{field}_{number}" for number in range(len(value))]
            fields[field] = "(" + "".join(f"{leaf}, " for leaf in names) + ")"
            parameters.extend(names)
        else:
            fields[field] = field
            parameters.append(field)

    results = ", ".join(f"result_{number}" for number in range(result_count))
    body = f"passes.{name}(Arrays({', '.join(fields.values())}), {results}, spec)"
    return _function(name, f"{', '.join(parameters)}, {results}, spec: tl.constexpr", body)


@functools.cache
def _function(name: str, parameters: str, body: str) -> Any:
    """Defines a Triton function from its source. The body may use every name in `operations`."""
    source = f"def {name}({parameters}):\n{textwrap.indent(body, '    ')}\n"
    # Triton reads a function's source through `linecache`, as a traceback does.
    file_name = f"<triton {_digest(source)}>"
    linecache.cache[file_name] = len(source), None, source.splitlines(keepends=True), file_name

    scope = vars(operations) | {
        "passes": passes,
        "Arrays": addressing.Arrays,
        "look_up": logits.look_up,
        "look_up_anywhere": logits.look_up_anywhere,
        "libdevice": libdevice,
        "__name__": __name__,
    }
    exec(compile(source, file_name, "exec"), scope)
    return triton.jit(scope[name])


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
