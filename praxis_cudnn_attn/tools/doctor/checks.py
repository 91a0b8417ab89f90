"""Checks an installation. Anything may be broken, so each check imports what it needs."""

import dataclasses
import importlib
import importlib.metadata
import logging
import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from praxis_cudnn_attn import __version__
from praxis_cudnn_attn.attention.common import disk_cache
from praxis_cudnn_attn.tools import logs

_OLDEST_JAX = (0, 11, 2)
_CUDA_EXTRAS = ("cuda12", "cuda13")
_INSTALL_PAX = (
    'Run `pip install "praxis-cudnn-attn[pax]"`, then `praxis-cudnn-attn install-pax`. '
    "If that changes nothing, uninstall the package named here and run both again."
)
_DO_NOT_TRAIN = "Do not train on it. Install the versions in docs/versions.md, or change backend."

CONSTRAINTS = Path(__file__).parents[2] / "constraints.txt"
# Those that `install-pax` installs, by import name. Praxis, Paxml and Lingvo pin a JAX and
# TensorFlow of 2024; the others ask for a second build of TensorFlow.
PAX_PACKAGES = {
    "praxis": "praxis==1.4.0",
    "paxml": "paxml==1.4.0",
    "lingvo": "lingvo==0.14.2",
    "seqio": "seqio==0.0.20",
    "t5": "t5==0.9.4",
    "tensorflow_text": "tensorflow-text==2.21.1",
}


@dataclasses.dataclass(frozen=True)
class Check:
    """The result of one check. A "warning" is for something absent that may not be needed here."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    remedy: str = ""


def examine(say: Callable[[str], None] = lambda _: None) -> list[Check]:
    """Runs every check, and returns the results. `say` is told when each one starts."""
    checks = [
        Check("praxis-cudnn-attn", "ok", f"{__version__} on Python {platform.python_version()}")
    ]

    def has_passed(name: str) -> bool:
        return any(check.name == name and check.status in ("ok", "warning") for check in checks)

    def run(name: str, check: Callable[[], Iterator[Check]], remedy: str, needs: str = "") -> None:
        """Runs `check`, if the one named `needs` has passed. `remedy` is for when it raises."""
        if needs and not has_passed(needs):
            checks.append(Check(name, "skipped", f"needs {needs}"))
            return
        say(f"Checking {name}")
        try:
            for result in check():
                checks.append(result)
        except Exception as error:  # a broken package can raise anything
            checks.append(Check(name, "failed", _summary(error), _with_version_advice(remedy)))

    gpus = _nvidia_gpus()
    # JAX logs a plugin that fails to load, and carries on without it.
    with logs.collecting("jax._src.xla_bridge", logging.ERROR) as plugin_errors:
        run("JAX", _jax, "Run `pip install --upgrade --force-reinstall jax jaxlib`.")
        run(
            "devices",
            lambda: _devices(gpus),
            "Unset JAX_PLATFORMS, or install the extra for the platform that it names.",
            needs="JAX",
        )
    run("CUDA plugin", lambda: _cuda_plugin(gpus, plugin_errors), _cuda_remedy(), needs="JAX")
    run("cuDNN handler", _cudnn_handler, _cuda_remedy(), needs="devices")
    checks.extend(_verdicts())
    run("backends", _backends, "Install the versions in docs/versions.md.", needs="devices")
    run("Praxis", _praxis, _INSTALL_PAX, needs="JAX")
    run("Praxis layer", _layer, _DO_NOT_TRAIN, needs="Praxis")
    run("Paxml", _paxml, _INSTALL_PAX, needs="Praxis")
    return checks


def _with_version_advice(remedy: str) -> str:
    """Puts before `remedy` the advice to install the tested versions, if any package differs."""
    differences = remedy_for_versions()
    return f"{differences} If that does not help: {remedy}" if differences else remedy


def _jax() -> Iterator[Check]:
    """Checks that JAX loads, and is new enough."""
    jax = importlib.import_module("jax")
    jaxlib = importlib.import_module("jaxlib.version")
    versions = f"jax {jax.__version__}, jaxlib {jaxlib.__version__}"
    if jax.__version_info__ >= _OLDEST_JAX:
        yield Check("JAX", "ok", versions)
        return
    oldest = ".".join(map(str, _OLDEST_JAX))
    remedy = (
        f'Run `pip install --upgrade "jax>={oldest}"`. Installing Praxis with its dependencies '
        "downgrades JAX; `praxis-cudnn-attn install-pax` does not."
    )
    yield Check("JAX", "failed", f"{versions}; this package needs {oldest} or newer", remedy)


def _devices(gpus: list[str]) -> Iterator[Check]:
    """Checks that JAX uses a GPU, if `gpus` names any."""
    devices = importlib.import_module("jax").local_devices()
    description = f"{len(devices)} × {devices[0].device_kind}"
    if not gpus or devices[0].platform != "cpu":
        yield Check("devices", "ok", description)
        return
    unused = f"{description}; JAX is not using the {gpus[0]}"
    if _cpu_only():
        yield Check("devices", "warning", unused, "Unset JAX_PLATFORMS.")
    else:
        remedy = "Mend the CUDA plugin if it fails below; else check CUDA_VISIBLE_DEVICES."
        yield Check("devices", "failed", unused, remedy)


def _cuda_plugin(gpus: list[str], errors: list[str]) -> Iterator[Check]:
    """Checks that exactly one of JAX's CUDA plugins is installed, and that it loads.

    Args:
      gpus: The names of this machine's GPUs.
      errors: What JAX logged while it loaded its plugins.
    """
    name = "CUDA plugin"
    jaxlib = installed_version("jaxlib")
    plugins = {}  # each one's version, by the name of its extra
    for extra in _CUDA_EXTRAS:
        version = installed_version(f"jax-{extra}-plugin")
        if version:
            plugins[extra] = version
    detail = ", ".join(f"jax-{extra}-plugin {version}" for extra, version in plugins.items())
    remedy = _cuda_remedy(next(iter(plugins), _CUDA_EXTRAS[0]))
    errors = [error for error in errors if "cuda" in error.lower()]

    if not plugins and gpus:
        yield Check(name, "failed", "not installed", remedy)
    elif not plugins:
        yield Check(name, "warning", "not installed; `explain` needs it for a GPU target", remedy)
    elif len(plugins) > 1:
        yield Check(name, "failed", f"{detail}; they conflict", "Uninstall one of the two.")
    elif jaxlib not in plugins.values():
        yield Check(name, "failed", f"{detail} does not match jaxlib {jaxlib}", remedy)
    elif errors and (gpus or _cpu_only()):  # otherwise it only failed to find a GPU
        yield Check(name, "failed", f"{detail}: {errors[0].splitlines()[0]}", remedy)
    else:
        yield Check(name, "ok", detail)


def _cuda_remedy(extra: str = _CUDA_EXTRAS[0]) -> str:
    return (
        f'Run `pip install "praxis-cudnn-attn[{extra}]"`. If that changes nothing, '
        "update the driver, and unset LD_LIBRARY_PATH, which can hide pip's libraries."
    )


def _cudnn_handler() -> Iterator[Check]:
    """Checks that cuDNN's handler can be used. On a GPU, this compiles and loads it."""
    from praxis_cudnn_attn.attention.backends.cudnn import handler
    from praxis_cudnn_attn.attention.target import current_target

    name = "cuDNN handler"
    target = current_target()
    refusal = handler.why_unavailable(target)
    if refusal:
        status: Any = "failed" if target.platform == "cuda" else "warning"
        detail = f"{refusal.reason}, so Triton takes those calls"
        yield Check(name, status, detail, _as_a_sentence(str(refusal.remedy)))
    elif handler.is_built():
        yield Check(name, "ok", str(handler.library_path()))
    else:
        yield Check(name, "ok", "it will be compiled on first use")


def _verdicts() -> Iterator[Check]:
    """Checks that the folder which keeps the self-check's verdicts can be written."""
    name = "self-check cache"
    folder = disk_cache.folder("self-check")
    try:
        disk_cache.check_writable(folder)
    except OSError as error:
        detail = (
            f"{folder} cannot be written ({error.strerror}), so no verdict will be kept, and "
            "every start checks its kernels again"
        )
        yield Check(name, "warning", detail, "Set XDG_CACHE_HOME to a folder that can be written.")
    else:
        yield Check(name, "ok", str(folder))


def _as_a_sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def _backends() -> Iterator[Check]:
    """Checks the results of each backend that this device can run."""
    from praxis_cudnn_attn.tools.doctor import parity

    for backend, refusals, error in parity.backend_errors():
        name = f"backend {backend}"
        if not refusals:
            yield _judge_error(name, error, "agrees with float32 attention")
        elif all(refusal.about == "installation" for refusal in refusals):
            # The device could run this backend, so it is the installation that is at fault.
            remedy = _as_a_sentence(str(refusals[0].remedy))
            yield Check(name, "failed", refusals[0].reason, _with_version_advice(remedy))
        else:
            yield Check(name, "skipped", "; ".join(refusal.reason for refusal in refusals))


def _praxis() -> Iterator[Check]:
    """Checks that Praxis loads, and lists the fixes that it needed."""
    from praxis_cudnn_attn.compat import changes

    importlib.import_module("praxis_cudnn_attn.pax")
    yield Check("Praxis", "ok", _versions("praxis", "flax", "fiddle", "lingvo"))
    yield Check("compatibility fixes", "ok", ", ".join(changes.made_so_far()))


def _layer() -> Iterator[Check]:
    """Checks our layer's results against Praxis's."""
    from praxis_cudnn_attn.tools.doctor import parity

    backend, error = parity.layer_error()
    yield _judge_error("Praxis layer", error, f"on {backend}, agrees with stock Praxis")


def _paxml() -> Iterator[Check]:
    """Checks that Paxml's trainer loads."""
    try:
        importlib.import_module("paxml.main")
    except ModuleNotFoundError as error:
        # The layers work without the trainer.
        detail = f"{error}, which `train`, `explain` and `verify` need"
        yield Check("Paxml", "warning", detail, _with_version_advice(_INSTALL_PAX))
        return
    yield Check("Paxml", "ok", _versions("paxml", "orbax-checkpoint", "tensorflow-cpu"))


def _judge_error(name: str, error: float | Exception, claim: str) -> Check:
    """Judges a relative error, or an exception. If the check passes, `claim` begins its detail."""
    from praxis_cudnn_attn.attention.checks import reference

    if isinstance(error, Exception):
        return Check(name, "failed", _summary(error), _DO_NOT_TRAIN)
    if error <= reference.TOLERANCE:
        return Check(name, "ok", f"{claim} to {error:.1e} in bfloat16, gradients included")
    return Check(name, "failed", f"wrong results, with relative error {error:.1e}", _DO_NOT_TRAIN)


def _nvidia_gpus() -> list[str]:
    """Returns the GPUs' names from nvidia-smi, which also sees those that JAX cannot use."""
    program = shutil.which("nvidia-smi")
    if not program:
        return []
    query = [program, "--query-gpu=name", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    return listed.stdout.splitlines()


def _cpu_only() -> bool:
    return os.environ.get("JAX_PLATFORMS") == "cpu"


def _versions(*distributions: str) -> str:
    """Lists those of the distributions that are installed, each with its version."""
    versions = {name: installed_version(name) for name in distributions}
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def _summary(error: BaseException) -> str:
    """Returns the error's type, and the first line of its message."""
    lines = str(error).strip().splitlines()
    first_line = lines[0] if lines else ""
    return f"{type(error).__name__}: {first_line}"


def changes_to_other_code() -> list[dict[str, Any]]:
    """Lists every change that the package can make, or none if JAX is too broken to load them."""
    try:
        from praxis_cudnn_attn.compat import changes
    except Exception:  # reported by the check of JAX
        return []
    return [dataclasses.asdict(change) for change in changes.CHANGES]


def installed_version(distribution: str) -> str | None:
    """Returns the version of a distribution, or None if it is not installed."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def tested_versions() -> dict[str, str]:
    """Returns the version of each distribution that the package was tested with, by name."""
    lines = CONSTRAINTS.read_text(encoding="utf-8").splitlines()
    pins = [line for line in lines if not line.startswith("#")]
    return dict(pin.split("==") for pin in [*pins, *PAX_PACKAGES.values()])


def remedy_for_versions() -> str:
    """Names each installed package of another version, and the way back. Empty if there is none."""
    differences = []
    for name, tested in tested_versions().items():
        installed = installed_version(name)
        if installed not in (None, tested):
            differences.append(f"{name} {installed} (tested: {tested})")
    if not differences:
        return ""
    return (
        f"These packages differ from the tested set: {', '.join(differences)}. To get the tested "
        f'versions, run `pip install --constraint {CONSTRAINTS} "praxis-cudnn-attn[pax]"`.'
    )
