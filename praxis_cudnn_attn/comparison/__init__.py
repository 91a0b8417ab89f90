"""The parity checks: of a fused model with stock Praxis, and of a plain call with the reference.

There are two ways in, and `witness` records which kernels really ran in either:

  call_check  Checks one call of `dot_product_attention`.
  configs     Checks a Praxis config.

A config is checked with the files below. The `verify` command shares the first five.

  variants    Makes the versions of a config that are compared.
  survey      Finds a model's attention layers, and measures their logits.
  sharpening  Scales new weights until the logits have a trained model's size.
  measure     Runs the float32, stock and fused versions on the same batches.
  agreement   Sets the limit on the fused version's error.
  calls       Calls each kind of Praxis layer on a made-up batch.
  decoding    Compares a layer's prefill and steps with its whole forward pass.
  long_rows   Checks a layer's mask function on a row of the job's length.
"""
