"""The gated activations of an MLP. Architectures name them, so this module imports no torch."""

from typing import NamedTuple


class Glu(NamedTuple):
    """`activation(gate) * (up + up_offset)`. The defaults are SwiGLU."""

    is_gelu: bool = False
    """Whether the activation is GELU's tanh approximation, and not `gate * sigmoid(alpha * gate)`."""
    alpha: float = 1.0
    limit: float | None = None
    """If set, `gate` is first clamped from above, and `up` from both sides."""
    up_offset: float = 0.0
    interleaved: bool = False
    """Whether `gate` and `up` are the even and the odd columns of a row, and not its halves."""


GLUS = {"silu": Glu(), "swish": Glu(), "gelu_pytorch_tanh": Glu(is_gelu=True), "gelu_new": Glu(is_gelu=True)}
"""The GLU for each of transformers' names of an activation."""

# Since 1 + tanh(z) = 2 sigmoid(2 z), GELU is close to x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x**2)).
GELU_LINEAR = 1.5957691216057308
GELU_CUBIC = 0.044715 * GELU_LINEAR
