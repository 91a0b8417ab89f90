"""A worker that says which card this is, and which versions run on it."""

import importlib.metadata
import os
import platform

import jax

from praxis_cudnn_attn.attention.checks import store
from praxis_cudnn_attn.attention.target import current_target
from scripts.gpu_run import card, messages


def main() -> None:
    """Sends the supervisor one row, with the card and the version of every package."""
    with card.from_command_line() as options:
        target = current_target()
        # Of two copies of a package, the first on the path is the one that is imported.
        last_first = reversed(list(importlib.metadata.distributions()))
        versions = {package.name: package.version for package in last_first}
        packages = dict(sorted(versions.items()))
        facts = {
            "card": str(target),
            "count": jax.local_device_count(),
            "capability": target.capability,
            "cudnn": target.cudnn_version,
            "versions": store.versions(target),
            "cores": os.cpu_count(),
            "python": platform.python_version(),
            "packages": packages,
        }
    text = f"{target}: {facts['versions']}, torch {packages.get('torch', 'is not installed')}"
    messages.send_row(options.names[0], text, failed=False, facts=facts)


if __name__ == "__main__":
    main()
