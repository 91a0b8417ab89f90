"""Reads and writes a tuning file, and tests an entry's conditions against a call.

docs/performance.md describes the format.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from praxis_cudnn_attn.attention import backend_list
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.attention.types import Problem

VERSION = 1  # of the format

_SIDES = (16, 32, 64, 128, 256)
# Each field of a `Tiling`, and the values that it can have.
TILING_VALUES = {"own": _SIDES, "step": _SIDES, "warps": (1, 2, 4, 8, 16), "stages": range(1, 9)}

type Fact = str | int | bool  # a call's value for one condition
type Conditions = Mapping[str, Fact | list[Fact]]  # a list stands for any of its values

# What a kernel may load beside the queries, keys and values. A call's are joined by "+".
_LOADS = ("bias", "table", "dense_mask", "dropout")
_LOAD_COMBINATIONS = tuple(
    "+".join(names) for count in (1, 2, 3, 4) for names in itertools.combinations(_LOADS, count)
)

# Each condition, and the values that it can have.
CONDITION_VALUES: dict[str, Sequence[Fact]] = {
    "decoding": (False, True),
    "dtype": ("16-bit", "tf32", "float32"),
    "cache": ("plain", "8-bit", "mixed"),
    "head_width": (64, 128, 256, 512, 1024),
    "cap": (False, True),
    "loads": ("nothing", *_LOAD_COMBINATIONS),
    "grouped": (False, True),
    "segment_ids": (False, True),
    "length": tuple(2**power for power in range(31)),
}


class Tiling(NamedTuple):
    """The tile sizes and launch settings of one of the Triton kernel's programs.

    Attributes:
      own: The number of queries, or keys, that a program holds.
      step: How many positions of the other side it takes at each step.
      warps: The number of warps that run it.
      stages: The number of steps whose loads are in flight.
    """

    own: int
    step: int
    warps: int
    stages: int

    def smaller(self) -> "Tiling | None":
        """Returns the next tiling to try if this one takes too much shared memory, or None.

        Loading ahead, which needs two stages, is given up last.
        """
        if self.stages > 2:
            return self._replace(stages=self.stages - 1)
        if self.step > 16 and 2 * self.step >= self.own:
            return self._replace(step=self.step // 2)
        if self.own > 16:
            return self._replace(own=self.own // 2, warps=min(self.warps, 4))
        return self._replace(stages=1) if self.stages > 1 else None


class Tilings(NamedTuple):
    """A tiling for each of the Triton kernel's main programs."""

    forward: Tiling
    query_gradient: Tiling
    key_gradients: Tiling


type Order = tuple[str, ...]  # the backends that `auto` tries first


@dataclasses.dataclass(frozen=True)
class Entry[T]:
    """Tilings or an order, and the conditions under which they apply."""

    when: Conditions
    value: T
    source: str  # a sentence that says where the value came from


@dataclasses.dataclass(frozen=True)
class TuningFile:
    """The contents of a tuning file.

    Attributes:
      chip: The chip's name, for messages.
      capabilities: The CUDA compute capabilities that it is for, as "9.0". Empty for any GPU.
      emulated: Whether the emulator's times chose the entries.
      tiles: The entries that set the Triton kernel's tiles. The first that applies decides.
      orders: The entries that set which backends `auto` tries first. The first decides here too.
    """

    chip: str
    capabilities: tuple[str, ...]
    emulated: bool = False
    tiles: tuple[Entry[Tilings], ...] = ()
    orders: tuple[Entry[Order], ...] = ()

    def is_for(self, target: Target) -> bool:
        """Whether the target is a GPU that this file is for."""
        is_listed = not self.capabilities or capability(target) in self.capabilities
        return target.platform == "cuda" and is_listed


def capability(target: Target) -> str:
    """Returns the target's compute capability as a tuning file writes it, such as "9.0"."""
    return "{}.{}".format(*target.capability)


def facts(problem: Problem) -> dict[str, Fact]:
    """Returns this call's value for each condition that an entry can ask for."""
    is_decoding = problem.is_decoding or problem.serving.is_mixed or problem.serving.is_latent
    length = problem.kv_len if is_decoding else min(problem.lengths)
    return {
        "decoding": is_decoding,
        "dtype": _dtype_fact(problem),
        "cache": _cache_fact(problem),
        "head_width": _round_up_to_power_of_two(max(64, problem.head_dim, problem.value_size)),
        "cap": bool(problem.formula.logit_cap),
        "loads": _loads_fact(problem),
        "grouped": problem.heads > problem.kv_heads,
        "segment_ids": problem.mask.segment_ids is not None,
        "length": _round_up_to_power_of_two(length),
    }


def _dtype_fact(problem: Problem) -> str:
    if problem.dtype.itemsize == 2:
        return "16-bit"
    name = problem.dtype.name
    if name == "float32" and not problem.target.multiplies_full_float32(problem.precision):
        return "tf32"
    return name


def _cache_fact(problem: Problem) -> str:
    if problem.serving.is_mixed:
        return "mixed"
    dtypes = problem.cache_dtypes or ()
    has_8_bits = any(dtype is not None and dtype.itemsize == 1 for dtype in dtypes)
    return "8-bit" if has_8_bits else "plain"


def _loads_fact(problem: Problem) -> str:
    formula = problem.formula
    functions = filter(None, (formula.score_function, formula.mask_function))
    is_loaded = {
        "bias": problem.has_bias,
        "table": any(term.shape for function in functions for term in function.term_types),
        "dense_mask": problem.mask.dense is not None,
        "dropout": formula.dropout_rate > 0,
    }
    loads = [name for name in _LOADS if is_loaded[name]]
    return "+".join(loads) if loads else "nothing"


def _round_up_to_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def conditions_hold(conditions: Conditions, call_facts: Mapping[str, Fact]) -> bool:
    """Whether a call with these `facts` meets all of an entry's conditions.

    What suits training does not suit decoding, so an entry applies to decoding only if it says so.
    """
    conditions = {"decoding": False, **conditions}
    return all(call_facts[name] in _as_list(wanted) for name, wanted in conditions.items())


def _as_list(wanted: Fact | list[Fact]) -> list[Fact]:
    return wanted if isinstance(wanted, list) else [wanted]


def as_text(file: TuningFile) -> str:
    """Returns the JSON text of a tuning file."""
    fields: dict[str, Any] = {
        "version": VERSION,
        "chip": file.chip,
        "capabilities": file.capabilities,
    }
    if file.emulated:
        fields["emulated"] = True
    fields["tiles"] = [
        {"when": entry.when, **_tilings_as_json(entry.value), "source": entry.source}
        for entry in file.tiles
    ]
    fields["orders"] = [
        {"when": entry.when, "backends": entry.value, "source": entry.source}
        for entry in file.orders
    ]
    return _format_json(fields, depth=0) + "\n"


def _tilings_as_json(tilings: Tilings) -> dict[str, Any]:
    return {
        program: {name: getattr(tiling, name) for name in TILING_VALUES}
        for program, tiling in tilings._asdict().items()
    }


def _format_json(value: Any, depth: int) -> str:
    """Writes JSON with each field of an entry on one line. Those fields lie at depth 3."""
    if depth == 3 or not value or not isinstance(value, (dict, list)):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        opening, closing = "{", "}"
        items = [f'"{name}": {_format_json(item, depth + 1)}' for name, item in value.items()]
    else:
        opening, closing = "[", "]"
        items = [_format_json(item, depth + 1) for item in value]
    indent = "  " * depth
    lines = ",\n".join(f"{indent}  {item}" for item in items)
    return f"{opening}\n{lines}\n{indent}{closing}"


def read(path: Path) -> TuningFile:
    """Reads and checks a tuning file. Any fault raises a `ValueError` that names the file."""
    try:
        return _parse(json.loads(path.read_bytes()))
    except OSError as error:
        fault = f"it cannot be read ({error.strerror})"
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        fault = f"it is damaged, or is not JSON ({error})"
    except ValueError as error:
        fault = str(error)
    raise ValueError(
        f"Cannot use the tuning file {path}: {fault}. "
        "Correct it, or write a new one with `praxis-cudnn-attn tune --out=FILE`."
    )


# In the functions below, `place` says where in the file a value lies, for an error's message.


def _parse(data: Any) -> TuningFile:
    """Checks a file's decoded JSON, and returns it as a `TuningFile`."""
    if isinstance(data, dict) and data.get("version", VERSION) != VERSION:
        raise ValueError(f"its version is {data['version']!r}, and this release reads {VERSION}")
    _check_fields(
        data,
        "the file",
        required=("version", "chip", "capabilities"),
        optional=("emulated", "tiles", "orders"),
    )
    capabilities = tuple(_check_type(data["capabilities"], list, "capabilities"))
    if not all(isinstance(text, str) and re.fullmatch(r"\d+\.\d", text) for text in capabilities):
        raise _unexpected_value("capabilities", 'a list such as ["9.0"]', capabilities)
    chip = _check_type(data["chip"], str, "chip")
    emulated = _check_type(data.get("emulated", False), bool, "emulated")

    tiles = []
    for place, entry in _checked_entries(data, "tiles", value_fields=Tilings._fields):
        tiles.append(Entry(entry["when"], _parse_tilings(entry, place), entry["source"]))
    orders = []
    for place, entry in _checked_entries(data, "orders", value_fields=["backends"]):
        order = _parse_order(entry["backends"], f"{place}.backends")
        orders.append(Entry(entry["when"], order, entry["source"]))
    return TuningFile(chip, capabilities, emulated, tiles=tuple(tiles), orders=tuple(orders))


def _checked_entries(
    data: Any, name: str, value_fields: Collection[str]
) -> Iterator[tuple[str, Any]]:
    """Yields the place of each entry in the list `data[name]`, and the entry.

    It first checks the entry's conditions and source, and that it has these `value_fields`. The
    caller checks what those hold.
    """
    for index, entry in enumerate(_check_type(data.get(name, []), list, name)):
        place = f"{name}[{index}]"
        _check_fields(entry, place, required=("when", *value_fields, "source"))
        _check_type(entry["source"], str, f"{place}.source")
        _check_fields(entry["when"], f"{place}.when", required=(), optional=CONDITION_VALUES)
        for condition, wanted in entry["when"].items():
            for value in _as_list(wanted):
                _check_choice(value, CONDITION_VALUES[condition], f"{place}.when.{condition}")
        yield place, entry


def _parse_tilings(entry: Any, place: str) -> Tilings:
    for program in Tilings._fields:
        _check_fields(entry[program], f"{place}.{program}", required=TILING_VALUES)
        for name, choices in TILING_VALUES.items():
            _check_choice(entry[program][name], choices, f"{place}.{program}.{name}")
    return Tilings._make(Tiling(**entry[program]) for program in Tilings._fields)


def _parse_order(names: Any, place: str) -> Order:
    """Checks a list of backends, and leaves out any that was removed after the file was written."""
    _check_type(names, list, place)
    kept = [name for name in names if str(name) not in backend_list.REMOVED]
    for name in kept:
        _check_choice(name, backend_list.NAMES, f"each of {place}")
    return tuple(kept)


def _check_fields(
    value: Any, place: str, required: Collection[str], optional: Collection[str] = ()
) -> None:
    """Raises unless `value` is an object with every required field, and no unknown one."""
    _check_type(value, dict, place)
    for name in required:
        if name not in value:
            raise ValueError(f'{place} has no "{name}"')
    for name in value:
        _check_choice(name, (*required, *optional), f"each field of {place}")


def _check_choice(value: Any, choices: Collection[Any], place: str) -> None:
    """Raises unless `value` is one of `choices`."""
    # The types must match too, since Python takes true for 1, and 64.0 for 64.
    if not any(value == choice and type(value) is type(choice) for choice in choices):
        raise _unexpected_value(place, f"one of {', '.join(map(json.dumps, choices))}", value)


def _check_type[T](value: Any, kind: type[T], place: str) -> T:
    """Returns `value`, or raises if it is not of this type."""
    if not isinstance(value, kind):
        names = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
        raise _unexpected_value(place, names[kind], value)
    return value


def _unexpected_value(place: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"expected {place} to be {expected}, got {json.dumps(value)[:60]}")
