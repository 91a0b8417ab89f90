"""The card that a worker runs on: the real one, or in a rehearsal the emulator."""

import argparse
import contextlib
from collections.abc import Iterator

import jax

from praxis_cudnn_attn.simulation import targets


@contextlib.contextmanager
def from_command_line() -> Iterator[argparse.Namespace]:
    """Yields the worker's arguments, with the card in force."""
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="+")
    parser.add_argument("--emulate")
    parser.add_argument("--cudnn", type=int)
    options = parser.parse_args()
    if options.emulate:
        with targets.simulated(options.emulate, "emulated", options.cudnn).in_force():
            yield options
    elif jax.default_backend() == "gpu":
        yield options
    else:
        raise SystemExit(f"Expected a GPU, got {jax.devices()}. To rehearse, pass --emulate=h100.")
