import jax.numpy as jnp
import pytest

from pagedmoe.kernels.numerics import activate, activate_with_slope


@pytest.mark.parametrize("function", [activate, activate_with_slope])
def test_an_unknown_activation_is_an_error(function):
    with pytest.raises(ValueError, match="no kernel has the activation 'relu'"):
        function(jnp.ones(1), "relu")
