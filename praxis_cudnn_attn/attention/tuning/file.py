"""A tuning file, and how it is read and written. docs/tuning.md describes the format."""

import dataclasses
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from praxis_cudnn_attn.attention import backend_list
from praxis_cudnn_attn.attention.target import Target
from praxis_cudnn_attn.attention.tuning import conditions
from praxis_cudnn_attn.attention.tuning.conditions import Conditions
from praxis_cudnn_attn.attention.tuning.tiling import Tiling

VERSION = 1

_SIDES = (16, 32, 64, 128, 256)
TILING_VALUES = {"own": _SIDES, "step": _SIDES, "warps": (1, 2, 4, 8, 16), "stages": range(1, 9)}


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
        _check_fields(entry["when"], f"{place}.when", (), conditions.VALUES)
        for condition, wanted in entry["when"].items():
            for value in conditions.listed(wanted):
                _one_of(value, conditions.VALUES[condition], f"{place}.when.{condition}")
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
