"""The text of docs/api.md, from the docstrings. `make tables` writes it."""

import inspect
import operator
import re
import textwrap
from typing import Any

import praxis_cudnn_attn
from praxis_cudnn_attn import testing
from praxis_cudnn_attn.attention.options import Options

_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:  .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^([\w*]+): ", re.MULTILINE)


def _markdown(documented: Any) -> str:
    """A docstring in Google's style, with its sections as lists."""

    def section(found: re.Match[str]) -> str:
        title, body = found[1], textwrap.dedent(found[2])
        if title in ("Args", "Attributes"):
            return _ENTRY.sub(r"- `\1`: ", body)
        return f"**{title}** {body}"

    return _SECTION.sub(section, inspect.cleandoc(documented.__doc__))


def _signature(name: str, function: Any) -> str:
    """Without annotations, which the text below it gives in words."""
    signature = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
    text = f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
    return f"```text\n{textwrap.fill(text, 100, subsequent_indent='    ')}\n```\n\n"


def _entries(*names: str) -> str:
    def entry(name: str) -> str:
        found = operator.attrgetter(name)(praxis_cudnn_attn)
        signature = _signature(name, found) if inspect.isfunction(found) else ""
        return f"### {name.removeprefix('testing.')}\n\n{signature}{_markdown(found)}"

    return "\n\n".join(map(entry, names))


def text() -> str:
    layers = (
        f"- `{name}`"
        for name in praxis_cudnn_attn.__all__
        if name.startswith("Cudnn") and name != "CudnnAttentionMixin"
    )
    return f"""\
# API

`make tables` writes this page from the docstrings. Every name is imported from `praxis_cudnn_attn`,
and loads JAX or Praxis only when it is first used. [Training](training.md) explains the shapes.

## Fusing a Pax model

{_entries("fuse_attention", "CudnnAttentionMixin", "make_pax_importable")}

## Options

{_markdown(Options)}

## JAX and Flax

{_entries("dot_product_attention", "Mask", "Mask.to_dense", "DistanceBias")}

{_entries("DistanceBias.to_dense", "attention_fn", "load_cudnn_handler")}

## Layers

Each is a subclass of the Praxis layer that it names. It reads the structure from the mask, has the
[options](#options) as fields, and adds no variable.

{"\n".join(layers)}

## Testing

{_entries(*(f"testing.{name}" for name in testing.__all__), "compile_target")}
"""
