"""The shape annotations are checked in every test. Here are faults that the check must find."""

import jax.numpy as jnp
import pytest
from jaxtyping import TypeCheckError

from praxis_cudnn_attn.attention import kernels
from praxis_cudnn_attn.attention.types import Operands


def test_an_argument_of_another_rank():
    with pytest.raises(TypeCheckError, match="statistic"):
        kernels.per_query(jnp.zeros((1, 2, 3, 4)))


def test_a_record_whose_fields_disagree():
    query, key = jnp.zeros((1, 3, 2, 8)), jnp.zeros((1, 3, 2, 16))
    with pytest.raises(TypeCheckError, match=r"parameters of .*Nothing.forward"):
        kernels.Nothing().forward(Operands(query, key, key))
