"""The Praxis layers. Importing any of them first makes Praxis importable.

These files carry a mask through a model, and the probabilities back. A mask has two forms: see
docs/design.md.

    models.py         Describes the model's mask
    stacks.py         Chooses the form as each of Praxis's stacks is entered, from the classes
                      inside it, and adds the stack's padding and causality to either form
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
