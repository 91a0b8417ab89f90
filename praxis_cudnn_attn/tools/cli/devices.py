"""Whether there may be a GPU, asked before JAX has started."""

from praxis_cudnn_attn.compat.private import Private

# JAX's public questions start its backends, which can no longer be chosen then.
_HAS_GPU = Private("jax._src.hardware_utils", "has_visible_nvidia_gpu")


def may_have_gpu() -> bool:
    return not _HAS_GPU.exists() or bool(_HAS_GPU.get()())
