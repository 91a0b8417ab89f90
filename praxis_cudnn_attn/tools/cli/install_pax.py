"""The `install-pax` command, which installs Pax's packages without their dependencies.

The dependencies that they declare cannot be met. The `pax` extra has the ones that they need.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys

from praxis_cudnn_attn.tools.doctor.checks import PAX_PACKAGES


def run(options: argparse.Namespace) -> int:
    """Installs those of `PAX_PACKAGES` that are missing."""
    present = [name for name in PAX_PACKAGES if importlib.util.find_spec(name)]
    missing = [pin for name, pin in PAX_PACKAGES.items() if name not in present]
    if present:
        print(f"Already installed, and left alone: {', '.join(present)}.", flush=True)
    if not missing:
        return 0

    command = [*_install_command(), "--quiet", "--no-deps", *missing]
    if subprocess.run(command).returncode != 0:
        raise ValueError(
            f"Could not install {', '.join(missing)}; the installer's message is above."
        )
    print(f"Installed {', '.join(missing)}.")
    return 0


def _install_command() -> list[str]:
    """Returns the command that installs into this environment: pip's, or else uv's."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    uv = shutil.which("uv")
    if uv:
        return [uv, "pip", "install", "--python", sys.executable]
    raise ValueError(
        "This environment has neither pip nor uv. Run `python -m ensurepip`, then try again."
    )
