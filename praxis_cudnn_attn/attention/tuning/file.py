"""A tuning file, and how it is read and written. docs/tuning.md describes the format."""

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

VERSION = 1

_SIDES = (16, 32, 64, 128, 256)
TILING_VALUES = {"own": _SIDES, "step": _SIDES, "warps": (1, 2, 4, 8, 16), "stages": range(1, 9)}

type Fact = str | int | bool
type Conditions = Mapping[str, Fact | list[Fact]]  # a list stands for any of its values

_LOADS = ("bias", "table", "dense_mask", "dropout")
_SOME_LOADS = (
    "+".join(names) for count in (1, 2, 3, 4) for names in itertools.combinations(_LOADS, count)
)

# Each condition, and the values that it can have.
CONDITION_VALUES: dict[str, Sequence[Fact]] = {
    "decoding": (False, True),
    "dtype": ("16-bit", "tf32", "float32"),
    "cache": ("plain", "8-bit", "mixed"),
    "head_width": (64, 128, 256, 512, 1024),
    "cap": (False, True),
    "loads": ("nothing", *_SOME_LOADS),
    "grouped": (False, True),
    "segment_ids": (False, True),
    "length": tuple(2**power for power in range(31)),
}


class Tiling(NamedTuple):
    """A program holds `own` queries or keys, and steps over the other side `step` at a time."""

    own: int
    step: int
    warps: int
    stages: int  # how many steps' loads are in flight

    def smaller(self) -> "Tiling | None":
        """The next to try if this takes too much shared memory. Loading ahead is given up last."""
        if self.stages > 2:
            return self._replace(stages=self.stages - 1)
        if self.step > 16 and 2 * self.step >= self.own:
            return self._replace(step=self.step // 2)
        if self.own > 16:
            return self._replace(own=self.own // 2, warps=min(self.warps, 4))
        return self._replace(stages=1) if self.stages > 1 else None


class Tilings(NamedTuple):
    """One for each of the Triton kernel's main programs."""

    forward: Tiling
    query_gradient: Tiling
    key_gradients: Tiling


type Order = tuple[str, ...]  # the backends that `auto` tries first


@dataclasses.dataclass(frozen=True)
class Entry[T]:
    when: Conditions
    value: T
    source: str  # a sentence that says where the value came from


@dataclasses.dataclass(frozen=True)
class TuningFile:
    chip: str
    capabilities: tuple[str, ...]  # CUDA's compute capabilities, as "9.0". Empty for any GPU
    emulated: bool = False  # whether the emulator's times chose the entries
    tiles: tuple[Entry[Tilings], ...] = ()
    orders: tuple[Entry[Order], ...] = ()

    def is_for(self, target: Target) -> bool:
        is_listed = not self.capabilities or capability(target) in self.capabilities
        return target.platform == "cuda" and is_listed


def capability(target: Target) -> str:
    return "{}.{}".format(*target.capability)


def read(path: Path) -> TuningFile:
    try:
        return _parsed(json.loads(path.read_bytes()))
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


def as_text(file: TuningFile) -> str:
    def tilings(value: Tilings) -> dict[str, Any]:
        return {
            program: {name: getattr(tiling, name) for name in TILING_VALUES}
            for program, tiling in value._asdict().items()
        }

    fields = {
        "version": VERSION,
        "chip": file.chip,
        "capabilities": file.capabilities,
        **({"emulated": True} if file.emulated else {}),
        "tiles": [{"when": e.when, **tilings(e.value), "source": e.source} for e in file.tiles],
        "orders": [{"when": e.when, "backends": e.value, "source": e.source} for e in file.orders],
    }
    return "".join(_laid_out(fields, depth=0)) + "\n"


def _laid_out(value: Any, depth: int) -> Iterator[str]:
    """JSON with a line for each field of an entry."""
    if depth == 3 or not value or not isinstance(value, (dict, list)):
        yield json.dumps(value, ensure_ascii=False)
        return
    is_object = isinstance(value, dict)
    yield "{" if is_object else "["
    for index, item in enumerate(value):
        yield ("," if index else "") + "\n" + "  " * (depth + 1)
        yield f'"{item}": ' if is_object else ""
        yield from _laid_out(value[item] if is_object else item, depth + 1)
    yield "\n" + "  " * depth + ("}" if is_object else "]")


def _parsed(data: Any) -> TuningFile:
    if isinstance(data, dict) and data.get("version", VERSION) != VERSION:
        raise ValueError(f"its version is {data['version']!r}, and this release reads {VERSION}")
    _check_fields(
        data, "the file", ("version", "chip", "capabilities"), ("emulated", "tiles", "orders")
    )
    capabilities = tuple(_typed(data["capabilities"], list, "capabilities"))
    if not all(isinstance(one, str) and re.fullmatch(r"\d+\.\d", one) for one in capabilities):
        raise _unexpected("capabilities", 'a list such as ["9.0"]', capabilities)
    return TuningFile(
        _typed(data["chip"], str, "chip"),
        capabilities,
        _typed(data.get("emulated", False), bool, "emulated"),
        tuple(
            Entry(entry["when"], _tilings(entry, place), entry["source"])
            for place, entry in _entries(data, "tiles", Tilings._fields)
        ),
        tuple(
            Entry(entry["when"], _order(entry["backends"], f"{place}.backends"), entry["source"])
            for place, entry in _entries(data, "orders", ["backends"])
        ),
    )


def _entries(data: Any, name: str, sets: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each entry of a list and its place, once all but the values that it sets are checked."""
    for index, entry in enumerate(_typed(data.get(name, []), list, name)):
        place = f"{name}[{index}]"
        _check_fields(entry, place, ("when", *sets, "source"))
        _typed(entry["source"], str, f"{place}.source")
        _check_fields(entry["when"], f"{place}.when", (), CONDITION_VALUES)
        for condition, wanted in entry["when"].items():
            for value in listed(wanted):
                _one_of(value, CONDITION_VALUES[condition], f"{place}.when.{condition}")
        yield place, entry


def _tilings(entry: Any, place: str) -> Tilings:
    for program in Tilings._fields:
        _check_fields(entry[program], f"{place}.{program}", TILING_VALUES)
        for name, values in TILING_VALUES.items():
            _one_of(entry[program][name], values, f"{place}.{program}.{name}")
    return Tilings._make(Tiling(**entry[program]) for program in Tilings._fields)


def _order(names: Any, place: str) -> Order:
    """A backend that has been removed since the file was written is left out."""
    kept = [name for name in _typed(names, list, place) if str(name) not in backend_list.REMOVED]
    for name in kept:
        _one_of(name, backend_list.NAMES, f"each of {place}")
    return tuple(kept)


def _check_fields(
    value: Any, place: str, required: Collection[str], optional: Collection[str] = ()
) -> None:
    _typed(value, dict, place)
    if missing := [name for name in required if name not in value]:
        raise ValueError(f'{place} has no "{missing[0]}"')
    for name in value:
        _one_of(name, (*required, *optional), f"each field of {place}")


def _one_of(value: Any, values: Collection[Any], place: str) -> None:
    # Python takes true for 1, and 64.0 for 64.
    if not any(value == one and type(value) is type(one) for one in values):
        raise _unexpected(place, f"one of {', '.join(map(json.dumps, values))}", value)


def _typed[T](value: Any, kind: type[T], place: str) -> T:
    if not isinstance(value, kind):
        names = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
        raise _unexpected(place, names[kind], value)
    return value


def _unexpected(place: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"expected {place} to be {expected}, got {json.dumps(value)[:60]}")


def facts(problem: Problem) -> dict[str, Fact]:
    """Returns this call's value for each condition that an entry can ask for."""
    dtype = "16-bit" if problem.dtype.itemsize == 2 else problem.dtype.name
    if dtype == "float32" and not problem.target.multiplies_full_float32(problem.precision):
        dtype = "tf32"
    functions = problem.formula.score_function, problem.formula.mask_function
    has = (
        problem.has_bias,
        any(term.shape for function in functions if function for term in function.term_types),
        problem.mask.dense is not None,
        problem.formula.dropout_rate > 0,
    )
    is_decoding = problem.is_decoding or problem.serving.is_mixed or problem.serving.is_latent
    has_8_bits = any(one is not None and one.itemsize == 1 for one in problem.cache_dtypes or ())
    return {
        "decoding": is_decoding,
        "dtype": dtype,
        "cache": "mixed" if problem.serving.is_mixed else "8-bit" if has_8_bits else "plain",
        "head_width": _power_of_two(max(64, problem.head_dim, problem.value_size)),
        "cap": bool(problem.formula.logit_cap),
        "loads": "+".join(itertools.compress(_LOADS, has)) or "nothing",
        "grouped": problem.heads > problem.kv_heads,
        "segment_ids": problem.mask.segment_ids is not None,
        "length": _power_of_two(problem.kv_len if is_decoding else min(problem.lengths)),
    }


def hold(conditions: Conditions, given: Mapping[str, Fact]) -> bool:
    """What suits training does not suit decoding, so an entry is for that only if it says so."""
    conditions = {"decoding": False, **conditions}
    return all(given[name] in listed(wanted) for name, wanted in conditions.items())


def listed(wanted: Fact | list[Fact]) -> list[Fact]:
    return wanted if isinstance(wanted, list) else [wanted]


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
