"""Rewrites requirements/ from pyproject.toml, keeping each pin that still fits.

All extras are resolved together, and each file after `pax.txt` lists only what it adds. `docs.txt`
is complete in itself, since the site is built without importing the package. The pins of the
README's install are also joined in the package's `constraints.txt`, for users and for `doctor`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path("requirements")
EXTRAS = ("pax", "cuda12", "tpu", "dev")
DOCS = "--group=docs"
CONSTRAINTS = Path("praxis_cudnn_attn/constraints.txt")


def resolve(sources: list[str], preferred: set[str]) -> set[str]:
    """Resolves these sources with uv, which keeps each of the `preferred` pins that still fits."""
    with tempfile.NamedTemporaryFile("w+", suffix=".txt") as pins:
        pins.write("\n".join(preferred))
        pins.flush()
        command = [sys.executable, "-m", "uv", "pip", "compile", *sources, "--quiet"]
        command += ["--no-header", "--no-annotate", "--output-file", pins.name]
        subprocess.run(command, check=True)
        return set(Path(pins.name).read_text().split())


def package_with(*extras: str) -> list[str]:
    """Returns uv's arguments for this package with these extras."""
    return ["pyproject.toml", *(f"--extra={extra}" for extra in extras)]


def read(name: str) -> list[str]:
    """Returns the pins in one file of requirements/."""
    return (FOLDER / f"{name}.txt").read_text().split()


def write(name: str, pins: set[str]) -> None:
    """Writes one file of requirements/."""
    (FOLDER / f"{name}.txt").write_text("".join(f"{pin}\n" for pin in sorted(pins)))


def constraints() -> str:
    """Returns the text of constraints.txt."""
    pins = [*read("pax"), *read("cuda12")]
    heading = "# The tested versions, for `pip install --constraint`. `make pins` writes this file."
    return "".join(f"{line}\n" for line in (heading, *sorted(pins)))


def main() -> None:
    """Rewrites each extra's file, docs.txt and constraints.txt."""
    current = {pin for name in (*EXTRAS, "docs") for pin in read(name)}
    together = resolve([*package_with(*EXTRAS), DOCS], current)
    base = resolve(package_with("pax"), together)
    for extra in EXTRAS:
        pins = resolve(package_with("pax", extra), together)
        write(extra, base if extra == "pax" else pins - base)
    write("docs", resolve([DOCS], together))
    CONSTRAINTS.write_text(constraints())


if __name__ == "__main__":
    main()
