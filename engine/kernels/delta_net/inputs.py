"""The inputs of a Gated DeltaNet layer: its parameters, and the state that a sequence carries.

The kernels also take `projected`, a contiguous [tokens, channels + value_heads * (value_dim + 2)]. A row has
the convolution's channels (queries, keys and values), the output gate, and then the logits of the update rate
(beta) and of the decay for each value head.
"""

from typing import NamedTuple

from torch import Tensor

L2_NORM_EPS = 1e-6


class DeltaNetSizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def out_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.out_width


class DeltaNetWeights(NamedTuple):
    conv: Tensor
    """[channels, taps], the causal convolution, which has no bias. The last tap reads the current token."""
    a_log: Tensor
    """[value_heads]. A token decays the state by `exp(-exp(a_log) * softplus(logit + dt_bias))`."""
    dt_bias: Tensor
    """[value_heads]."""
    norm: Tensor
    """[value_dim], the weight of the gated RMSNorm."""
    eps: float
    key_heads: int

    @property
    def sizes(self) -> DeltaNetSizes:
        (channels, taps), value_heads, value_dim = self.conv.shape, len(self.a_log), len(self.norm)
        key_dim = (channels - value_heads * value_dim) // (2 * self.key_heads)
        return DeltaNetSizes(self.key_heads, value_heads, key_dim, value_dim, taps)

    def parameters(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the tensors, since autograd does not look inside a tuple."""
        return self.conv, self.a_log, self.dt_bias, self.norm


class DeltaNetState(NamedTuple):
    conv: Tensor
    """[entries, taps - 1, channels] in the model's dtype: the convolution's last inputs, oldest first."""
    recurrent: Tensor
    """[entries, value_heads, the kernels' `state_floats`] in float32. The inner layout is up to them."""
