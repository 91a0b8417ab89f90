"""Fills offline-bundle/ with what the GPU tests and the benchmark need on a host with no network.

That host has x86-64 Linux, Python 3.12 with pip, JAX for CUDA, Flax, Optax, Triton 3.6, a C++
compiler and the usual scientific packages. With no TensorFlow there, the bundle serves the layers,
not the trainer. With PyTorch, FlexAttention is timed.
Installing the wheels counts against the GPU run's deadline.
"""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from praxis_cudnn_attn.tools.doctor.checks import PAX_PACKAGES

CHECKOUT = Path(__file__).resolve().parent.parent
BUNDLE = CHECKOUT / "offline-bundle"
LIMIT_MIB = 64

# What is imported, which is far less than what Praxis declares.
PACKAGES = {
    "Praxis": "praxis paxml lingvo clu ml-collections jax-bitempered-loss optax-shampoo",
    "Under Praxis": "typeguard wrapt six tqdm immutabledict termcolor",
    "This package": "jaxtyping wadler-lindig jax-triton nvidia-cudnn-frontend",
    "Fiddle": "fiddle graphviz libcst",
    "The tests": "covertable",
    # The host has these, but perhaps in versions too old for the rest.
    "pytest": "pytest pytest-xdist execnet iniconfig packaging pluggy pygments",
    "shared": "protobuf typing-extensions",
}

# pip matches each tag exactly, and does not infer the older ones.
_PLATFORMS = [f"manylinux{glibc}_x86_64" for glibc in ("2014", "_2_17", "_2_27", "_2_28")]

_LAUNCHER = """\
#!/bin/sh
# Runs a command with the bundle's wheels and the checkout on PYTHONPATH.
set -eu
fail() { echo "$0: $*" >&2; exit 2; }

[ $# -gt 0 ] || fail "expected a command, such as: python -m scripts.gpu_run"
# The GPU run counts the installation against its deadline.
export OFFLINE_BUNDLE_STARTED="$(date +%s)"
bundle=$(CDPATH= cd -- "$(dirname -- "$0")" && pwd)
# Outside the bundle, which has to stay small enough to copy.
site=${XDG_CACHE_HOME:-$HOME/.cache}/praxis-cudnn-attn/offline-@DIGEST@

if [ ! -d "$site" ]; then
  python=${PYTHON:-python3}
  case $("$python" --version) in
    "Python 3.12."*) ;;
    *) fail "expected Python 3.12, got $("$python" --version). Set PYTHON to one that has pip." ;;
  esac
  mkdir -p "${site%/*}"
  partial=$(mktemp -d "$site.XXXXXX")
  trap 'rm -rf "$partial"' EXIT
  PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --disable-pip-version-check \\
    --no-index --no-deps --no-compile --target "$partial" "$bundle"/*.whl >&2
  # Another run may have finished first.
  mv -T "$partial" "$site" 2>/dev/null || [ -d "$site" ] || fail "could not create $site."
  rm -rf "$partial"
fi

export PYTHONPATH="${bundle%/*}:$site${PYTHONPATH:+:$PYTHONPATH}"
# Importing Praxis without cached bytecode takes several times as long.
unset PYTHONDONTWRITEBYTECODE
exec "$@"
"""


def pins() -> list[str]:
    """Returns the pinned requirement for each of `PACKAGES`."""
    known = [*PAX_PACKAGES.values()]
    for file in sorted((CHECKOUT / "requirements").glob("*.txt")):
        known += file.read_text().split()
    known += (CHECKOUT / "requirements" / "old-jax.txt").read_text().split()  # the host's JAX
    by_name = {pin.partition("==")[0]: pin for pin in known}
    names = " ".join(PACKAGES.values()).split()
    missing = [name for name in names if name not in by_name]
    if missing:
        sys.exit(
            f"Expected a pin in requirements/ for {', '.join(missing)}, and found none. "
            "Run `make pins`, or take what is no longer needed out of PACKAGES."
        )
    return [by_name[name] for name in names]


def download(folder: Path) -> None:
    """Downloads the wheels for the host's platform into `folder`."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(folder)]
    command += ["--no-deps", "--only-binary=:all:", "--python-version=3.12", "--implementation=cp"]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    if subprocess.run([*command, *pins()]).returncode:
        sys.exit(f"Could not download the wheels; pip's message is above. {BUNDLE} is unchanged.")


def write_launcher(folder: Path) -> None:
    """Writes the script `run` beside the wheels."""
    # A bundle with other wheels installs into another folder.
    names = " ".join(sorted(wheel.name for wheel in folder.glob("*.whl")))
    digest = hashlib.sha256(names.encode()).hexdigest()[:12]
    launcher = folder / "run"
    launcher.write_text(_LAUNCHER.replace("@DIGEST@", digest))
    launcher.chmod(0o755)


def checked_size_mib(folder: Path) -> float:
    """Returns the bundle's size, or exits if that reaches the limit."""
    sizes = {file.name: file.stat().st_size / 2**20 for file in folder.iterdir()}
    total = sum(sizes.values())
    largest = max(sizes, key=lambda name: sizes[name])
    if total >= LIMIT_MIB:
        sys.exit(
            f"Expected a bundle under {LIMIT_MIB} MiB, got {total:.1f} MiB, of which {largest} is "
            f"{sizes[largest]:.1f}. Pin a smaller release, or take a package out of PACKAGES."
        )
    return total


def main() -> None:
    """Builds a new bundle, and puts it in the place of any old one."""
    # On the bundle's file system, so that it appears whole, by a rename.
    (CHECKOUT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CHECKOUT / "build") as scratch:
        fresh = Path(scratch, "fresh")
        download(fresh)
        write_launcher(fresh)
        size = checked_size_mib(fresh)
        if BUNDLE.exists():
            BUNDLE.rename(Path(scratch, "old"))
        fresh.rename(BUNDLE)
    print(
        f"{BUNDLE.name}/ holds {len(pins())} wheels, {size:.1f} MiB. "
        "Copy it with the checkout, then:\n"
        f"  {BUNDLE.name}/run python -m scripts.gpu_run"
    )


if __name__ == "__main__":
    main()
