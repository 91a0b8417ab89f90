"""cuDNN's kernels. `backend` lists the branches. `rows`, `packed` and `bias` each test the data for
one, and fit its mask to one of two calls.

`public_call`: every call that `jax.nn.dot_product_attention(implementation="cudnn")` can make goes
through it, in both passes. That function rounds the log-sum-exp that it returns, and takes none.
But `jax.vjp` of it gives a pullback whose leaves hold the output and the float32 log-sum-exp. The
forward pass reads them there, and the backward pass replaces them, so that the compiler drops its
forward kernel. docs/versions.md says what happens if that changes.

`graph_call`: a cap or packed rows take a custom call of our own. `graph.py` describes cuDNN's graph
as JSON, which is the call's only attribute. `handler.cc` hands that to NVIDIA's frontend when a
device first loads the program, and keeps the plan. So tracing needs no GPU, a program holds nothing
that is local to a process, and the emulator reads the same text as the handler. The price is that
we must state the workspace before cuDNN has been asked. The handler refuses a plan that needs more.
"""
