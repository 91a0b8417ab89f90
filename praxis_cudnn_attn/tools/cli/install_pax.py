"""Installs packages whose declared dependencies cannot be met. The `pax` extra has their needs."""

import argparse
import importlib.util
import shutil
import subprocess
import sys

from praxis_cudnn_attn.tools.doctor.checks import PAX_PACKAGES


def run(options: argparse.Namespace) -> int:
    present = [name for name in PAX_PACKAGES if importlib.util.find_spec(name)]
    missing = [pin for name, pin in PAX_PACKAGES.items() if name not in present]
    if present:
        print(f"Already installed, and left alone: {', '.join(present)}.", flush=True)
    if not missing:
        return 0
    if subprocess.run([*_installer(), "--quiet", "--no-deps", *missing]).returncode:
        raise ValueError(
            f"Could not install {', '.join(missing)}; the installer's message is above."
        )
    print(f"Installed {', '.join(missing)}.")
    return 0


def _installer() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    raise ValueError(
        "This environment has neither pip nor uv. Run `python -m ensurepip`, then try again."
    )
