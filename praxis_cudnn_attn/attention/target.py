"""`Target`, the device for which backends are chosen.

It is JAX's default device, unless `simulation/` has put a chip that is absent in its place.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Protocol

import jax

from praxis_cudnn_attn.compat.changes import CUDNN
from praxis_cudnn_attn.compat.private import LOAD_ERRORS, Private

# Major compute capabilities.
HOPPER = 9
BLACKWELL = 10

_CUDNN_VERSION = Private(CUDNN, "check_cudnn_version")

# A JAX context is part of jit's cache key, so a function is traced anew for each target.
_target_in_force = jax.make_user_context(None)


class Surroundings(Protocol):
    """The context that must be entered to trace code for a simulated device."""

    @property
    def label(self) -> str:
        """How the device is simulated: "emulated" or "compiled"."""

    def __call__(self) -> contextlib.AbstractContextManager[None]: ...


@dataclasses.dataclass(frozen=True)
class Target:
    """What is known about the device that attention is to run on.

    Attributes:
      platform: "cpu", "cuda", "tpu", or another of JAX's names for a platform.
      name: The kind of device, for messages.
      capability: CUDA's compute capability, or (0, 0) on any other platform.
      cudnn_version: As 92900 for 9.29.0, or None if JAX cannot say.
      surroundings: What simulates the device, or None if it is real.
      defaults_to_tf32: Whether it multiplies float32 matrices in TF32 unless told otherwise.
    """

    platform: str
    name: str
    capability: tuple[int, int] = (0, 0)
    cudnn_version: int | None = None
    surroundings: Surroundings | None = None
    defaults_to_tf32: bool = False

    def __str__(self) -> str:
        return f"{self.name} ({self.surroundings.label})" if self.surroundings else self.name

    @property
    def is_emulated(self) -> bool:
        """Whether the device is absent, and its kernels run in an emulator on the CPU."""
        return self.surroundings is not None and self.surroundings.label == "emulated"

    def multiplies_full_float32(self, precision: str | None) -> bool:
        """Returns whether this matmul precision of JAX's asks for more than TF32's 10 bits here."""
        if precision in (None, "default"):
            return not self.defaults_to_tf32
        return precision not in ("high", "tensorfloat32", "bfloat16", "TF32_TF32_F32")

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Makes this the current target inside the `with` block."""
        surroundings = self.surroundings or contextlib.nullcontext
        with _target_in_force(self), surroundings():
            yield


def current_target() -> Target:
    """Returns the target in force, or else the default device, with cuDNN's version filled in."""
    target: Target = _target_in_force.value or _default_device()
    if target.platform != "cuda":
        return target
    try:
        version = _CUDNN_VERSION.get()()
    except LOAD_ERRORS:  # JAX has moved its private function, or cuDNN does not load
        version = None
    return dataclasses.replace(target, cudnn_version=version)


def _default_device() -> Target:
    device = jax.config.jax_default_device
    if not isinstance(device, jax.Device):  # None, or the name of a platform
        device = jax.local_devices(backend=device)[0]
    if device.platform == "gpu" and "cuda" in device.client.platform_version.lower():
        major, minor = (int(part) for part in device.compute_capability.split("."))
        return Target("cuda", device.device_kind, (major, minor), defaults_to_tf32=major >= 8)
    return Target(device.platform, device.device_kind)
