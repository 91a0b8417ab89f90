"""The fused Praxis layers and models. Importing any of them first makes Praxis importable.

The attention layers:

    base.py           Holds what all of them share, and plans a call in training or prefill
    dot_product.py    Fuses `DotProductAttention` and most of Praxis's subclasses of it
    local.py          Fuses the local layers that have a bias of their own
    multi_query.py    Fuses `MultiQueryDotProductAttention`
    grouped_query.py  Fuses `GroupedQueryAttention`
    steps.py          Runs the attention of an `extend_step`
    caches.py         Reads and writes the decode state, and says how it is sharded
    functions.py      Carries a subclass's mask and score functions to the plan

The conversion of a config:

    conversion.py     Swaps each class in a config for its fused counterpart
    derived.py        Makes the counterpart of a user's subclass
    overrides.py      Finds the overrides that a kernel would skip

The rest carry a mask through a model, and the probabilities back. A mask travels in one of two
forms, as a `CarriedMask` or as Praxis's own array: see docs/design.md.

    models.py         Describes the model's mask
    stacks.py         Chooses the form as each of Praxis's stacks is entered, from the classes
                      inside it, and adds the stack's padding and causality to either form
    praxis_masks.py   Converts between the two forms
    origins.py        Remembers the structure from which an array was built
    relative_bias.py  Gives a relative bias the same two forms
    probabilities.py  Decides whether a user's class could receive the probabilities. If so,
                      Praxis's attention is traced beside the kernel, for that result alone
    replay.py         Gives that second path the results of the steps that both share, so that an
                      override runs once
    linearity.py      Records each reason for a T×S array, and marks these arrays so that `explain`
                      sees which ones the program keeps
"""

from praxis_cudnn_attn import make_pax_importable

make_pax_importable()
