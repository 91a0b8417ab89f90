"""Rewrites requirements/ from pyproject.toml, keeping each pin that still fits.

All extras are resolved together, and each file after `pax.txt` lists only what it adds.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path("requirements")
EXTRAS = ("pax", "cuda12", "tpu", "dev")


def resolve(extras: tuple[str, ...], preferred: set[str]) -> set[str]:
    with tempfile.NamedTemporaryFile("w+", suffix=".txt") as pins:
        pins.write("\n".join(preferred))
        pins.flush()
        command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--quiet"]
        command += ["--no-header", "--no-annotate", "--output-file", pins.name]
        subprocess.run([*command, *(f"--extra={extra}" for extra in extras)], check=True)
        return set(Path(pins.name).read_text().split())


def main() -> None:
    current = {pin for extra in EXTRAS for pin in (FOLDER / f"{extra}.txt").read_text().split()}
    together = resolve(EXTRAS, current)
    base = resolve(("pax",), together)
    for extra in EXTRAS:
        pins = base if extra == "pax" else resolve(("pax", extra), together) - base
        (FOLDER / f"{extra}.txt").write_text("".join(f"{pin}\n" for pin in sorted(pins)))


if __name__ == "__main__":
    main()
