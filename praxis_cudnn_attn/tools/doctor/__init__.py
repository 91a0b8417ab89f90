"""The logic of `doctor`. It must load where nothing else does, JAX included."""
