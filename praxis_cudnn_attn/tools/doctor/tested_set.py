"""Compares the installed packages with the versions that the tests ran on."""

import importlib.metadata
from pathlib import Path

from praxis_cudnn_attn.tools.cli import install_pax

CONSTRAINTS = Path(__file__).parents[2] / "constraints.txt"


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def tested_versions() -> dict[str, str]:
    lines = CONSTRAINTS.read_text(encoding="utf-8").splitlines()
    pins = [line for line in lines if not line.startswith("#")]
    return dict(pin.split("==") for pin in [*pins, *install_pax.PACKAGES.values()])


def remedy() -> str:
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
