"""The backend that runs cuDNN's flash attention. Start reading at `backend.py`.

    backend.py      Says which problems cuDNN takes, and lists the branches for each mask.

Three modules implement those branches. Each tests whether the data suits it, and builds a kernel.

    rows.py         Each row is one document, perhaps with padding at its end.
    packed.py       Rows hold several documents.
    bias.py         Any mask, as a T×S bias.

Those kernels reach cuDNN in one of two ways.

    public_call.py  Through `jax.nn.dot_product_attention`, for every call that it can make.
    graph_call.py   Through a custom call of our own, for a logit cap or packed rows.

Our backward pass must start from a saved output and a float32 log-sum-exp, and JAX's function has
no argument for either. `PublicCall` explains how it gets round that, and docs/design.md says what
happens if JAX changes.

The custom call is made of these parts.

    graph.py        Describes cuDNN's graph as JSON, which is the call's only attribute.
    handler.cc      Hands that JSON to NVIDIA's frontend when a device first loads the program,
                    keeps the plan that comes back, and runs it.
    handler.py      Compiles and loads `handler.cc`.
    workspace.py    Predicts how much scratch memory the plan will need.

With the graph as text, tracing needs no GPU, a program holds nothing that is local to a process,
and the emulator reads the same text as the handler. The price is that we must state the size of the
workspace before cuDNN has been asked. The handler refuses a plan that needs more.
"""
