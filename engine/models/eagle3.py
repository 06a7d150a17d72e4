"""An EAGLE3 draft model (Li et al., 2025) on the native kernels.

The model is a single Llama layer. At a position, it reads a hidden state and the next token, and predicts the
token after that. The hidden state is a projection of three of the policy's, or else the draft model's own
output for the position before.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding

from rlctl.engine.kernels.matmul import Projection
from rlctl.engine.kernels.rowwise import NormSettings
from rlctl.engine.models.architectures.base import dense_mlp
from rlctl.engine.models.architectures.parts import Attention, Rope
from rlctl.engine.models.eagle3_config import FIX, KEY, read_eagle3_config
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.layers.builder import PartBuilder
from rlctl.engine.models.layers.context import ForwardContext, MixerBackend, rope_tables
from rlctl.engine.models.layers.feed_forwards import DenseMLP
from rlctl.engine.models.layers.mixers import SelfAttention
from rlctl.errors import BadInput, describe


def _read_weights(folder: Path) -> dict[str, Tensor]:
    """Read the tensors under the names of `Eagle3`'s modules. Many draft models have no safetensors file."""
    weights: dict[str, Tensor] = {}
    for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        weights |= (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
    return {
        name.replace("layers.0.", "midlayer."): tensor for name, tensor in weights.items() if name != "t2d"
    }


class Eagle3(nn.Module):
    d2t: Tensor
    """What to add to a token's id in the draft vocabulary, to get its id in the policy's."""

    def __init__(self, folder: Path, policy: LanguageModel) -> None:
        """Load the draft model onto the policy's device, in the policy's dtype."""
        super().__init__()
        self.config = read_eagle3_config(folder, policy.shape)
        self._cache_layer = len(policy.layer_specs)
        embedding = policy.hf.get_input_embeddings()
        try:
            weights = _read_weights(folder)
            self._build_modules(has_embedding="embed_tokens.weight" in weights)
            weights.setdefault("d2t", torch.zeros(self.config.vocabulary, dtype=torch.int64))
            self.load_state_dict(weights, assign=True)
        except Exception as error:  # safetensors, pickle and torch each have errors of their own
            raise BadInput(KEY, f"its weights cannot be loaded ({describe(error)[:300]})", FIX) from None
        self.requires_grad_(False).to(embedding.weight)
        draft_ids = torch.arange(len(self.d2t), device=self.d2t.device)
        self.d2t.clamp_(-draft_ids, policy.shape.vocabulary - 1 - draft_ids)
        self._embed = getattr(self, "embed_tokens", embedding).__call__
        self.rotary_emb = LlamaRotaryEmbedding(self.config.layer).to(self.d2t.device)
        self._build_parts(policy)

    def _build_modules(self, *, has_embedding: bool) -> None:
        layer, hidden = self.config.layer, self.config.layer.hidden_size
        with torch.device("meta"):
            self.fc = nn.Linear(len(self.config.read_layers) * hidden, hidden, bias=False)
            self.midlayer = LlamaDecoderLayer(layer, 0)
            self.midlayer.hidden_norm, self.norm = LlamaRMSNorm(hidden), LlamaRMSNorm(hidden)
            for name in ("q_proj", "k_proj", "v_proj"):
                outputs = getattr(self.midlayer.self_attn, name).out_features
                setattr(self.midlayer.self_attn, name, nn.Linear(2 * hidden, outputs, layer.attention_bias))
            self.lm_head = nn.Linear(hidden, self.config.vocabulary, bias=False)
            self.register_buffer("d2t", torch.empty(self.config.vocabulary, dtype=torch.int64))
            if has_embedding:
                self.embed_tokens = nn.Embedding(layer.vocab_size, hidden)

    def _build_parts(self, policy: LanguageModel) -> None:
        layer = self.config.layer
        builder = PartBuilder(policy.kernels, NormSettings(layer.rms_norm_eps, 0.0), Projection)
        self.attention = Attention.from_config(layer)
        self._self_attention = SelfAttention(self.attention, self.midlayer, builder)
        self._mlp = DenseMLP(dense_mlp(layer), self.midlayer, builder)
        self.project = builder.projection(self, "fc")
        """Turns the policy's hidden states, concatenated, into the draft model's."""
        self._lm_head = builder.projection(self, "lm_head")
        self._token_norm, self._hidden_norm, self._mlp_norm = (
            builder.norm(self.midlayer, name)
            for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        self._final_norm = builder.norm(self, "norm")
        for projection in builder.projections:
            projection.fuse_storage()

    def forward(
        self, hidden: Tensor, next_tokens: Tensor, positions: Tensor, backend: MixerBackend
    ) -> Tensor:
        """Return the hidden states for the following positions."""
        normed, rope = self._hidden_norm(hidden), Rope(self.attention.head_dim)
        context = ForwardContext({rope: rope_tables(self.rotary_emb, rope, positions)}, backend)
        x = torch.cat([self._token_norm(self._embed(next_tokens)), normed], 1)
        x = self._self_attention(x, self._cache_layer, context)
        x, residual = self._mlp_norm.fused_add(x, normed if self.config.norm_before_residual else hidden)
        return self._mlp(x)[0] + residual

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits over the draft vocabulary."""
        return self._lm_head(self._final_norm(hidden))
