"""The benchmark. It needs Praxis, but neither Paxml nor TensorFlow. `workloads` needs only JAX."""
