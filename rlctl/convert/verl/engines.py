"""Checks the flags of Megatron, VeOmni and TorchTitan, most of which only choose how an update is computed.

Megatron's overrides can also change the model or the loss, so an override that is not listed is refused.
"""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl.prefixes import ACTOR, MODEL

_TRANSFORMER = "*.override_transformer_config"
_OPTIMIZER = "*.override_optimizer_config"
_NO_ROUTER_LOSS = "rlctl has no such router loss. See the recipe's train.load_balancing_coef"
_NO_MTP = "rlctl does not train multi-token prediction layers"
_BFLOAT16 = "leave it out. For float32, set the recipe's model.dtype"


def _under(group: str, names: str) -> str:
    return " ".join(f"{group}.{name}" for name in names.split())


# `common.check_unmapped` describes both tables.
_FIXED: tuple[tuple[str, object, str], ...] = (
    ("*.router_replay.mode", "disabled", "rlctl's trainer routes each token itself, and replays no routing"),
    (f"{_TRANSFORMER}.moe_z_loss_coeff", 0, _NO_ROUTER_LOSS),
    (f"{_TRANSFORMER}.moe_router_bias_update_rate", 0, "rlctl does not update the routers' biases"),
    (f"{_TRANSFORMER}.moe_expert_capacity_factor", None, "rlctl's experts drop no tokens"),
    (f"{_TRANSFORMER}.*_dropout", 0, "rlctl trains with no dropout"),
    (f"{_TRANSFORMER}.fp[48]", None, "rlctl computes in bfloat16 or float32"),
    (f"{_TRANSFORMER}.dsa_indexer_loss_coeff", 0, "rlctl has no loss for a sparse attention's indexer"),
    (f"{_TRANSFORMER}.mtp_num_layers", 0, _NO_MTP),
    ("*.veomni.qat_implementation", "none", "rlctl has no quantization-aware training"),
    ("*.veomni.load_checkpoint_path", None, "rlctl cannot read VeOmni's checkpoints"),
    ("*.torchtitan.dtype", "bfloat16", _BFLOAT16),
    ("critic.megatron.dtype", "bfloat16", _BFLOAT16),
    ("actor_rollout_ref.ref.megatron.dtype", "bfloat16", _BFLOAT16),
    ("*.override_mcore_model_config", {}, "it takes a table"),
)

_UNNEEDED = {
    common.FSDP_ONLY: " ".join(
        (
            "*.megatron.*_parallel* *.megatron.max_seqlen_per_dp_cp_rank *.use_distributed_optimizer",
            "*.use_megatron_fsdp *.override_ddp_config* *.veomni.*_parallel_size *.veomni.enable_full_shard",
            "*.veomni.basic_modules *.torchtitan.*_parallel_*",
            _under(_TRANSFORMER, "*pipeline* *_parallel_size *_parallel_algo sequence_parallel cp_comm_type"),
            _under(_TRANSFORMER, "cp_partition_mode sequence_packing_scheduler max_seqlen_per_dp_cp_rank"),
        )
    ),
    "rlctl has its own kernels": " ".join(
        (
            "*.veomni.*_implementation *.veomni.force_use_huggingface *.torchtitan.attn_type",
            _under(_TRANSFORMER, "*_fusion *_fusion_impl use_fused_* use_flash_attn attention_backend"),
            _under(_TRANSFORMER, "*persist_layer_norm transformer_impl moe_grouped_gemm *cuda_graph*"),
        )
    ),
    common.ONLY_TUNES_SPEED: " ".join(
        (
            "*.megatron.pad_* *.veomni.activation_offload_* *.veomni.enable_reentrant *.veomni.init_device",
            _under("*.torchtitan", "activation_checkpoint spmd_backend max_seq_len"),
            _under(
                _TRANSFORMER, "recompute_* *_recompute *overlap* *offload* *_p2p_* *deepep* *_dispatcher_*"
            ),
            _under(_TRANSFORMER, "variable_seq_lengths use_cpu_initialization calculate_per_token_loss"),
            _under(_OPTIMIZER, "*offload* overlap_* pin_cpu_*"),
            "*.use_precision_aware_optimizer",
        )
    ),
    "it changes only the rounding": "*.main_grads_dtype *.exp_avg_dtype *.exp_avg_sq_dtype "
    "*.veomni.mixed_precision *.torchtitan.mixed_precision "
    + _under(_TRANSFORMER, "moe_router_dtype attention_softmax_in_fp32"),
    "the architecture is read from the model's folder": "*.use_mbridge *.vanilla_mbridge "
    + _under(_TRANSFORMER, "position_embedding_type normalization swiglu multi_latent_attention"),
    "rlctl reads and writes checkpoints in its own format": "*.megatron.*dist_c* *.megatron.distrib_optim_* "
    "*.veomni.ckpt_manager *.optim.use_checkpoint_opt_param_scheduler",
    "the optimizer is AdamW": "*.optim.muon_* *.optim.use_layer_wise_*",
    "verl's weight decay is constant": "*.optim.weight_decay_incr_style",
    "the schedule is not WSD": "*.optim.lr_wsd_*",
    "the indexer has no loss": f"{_TRANSFORMER}.dsa_indexer_use_sparse_loss",
    "routing is not replayed": "*.router_replay.* *.enable_rollout_routing_replay",
    "multi-token prediction is not trained, and as a draft it changes only the speed": "*.model.mtp.*",
}


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    common.check_unmapped(flags, _FIXED, _UNNEEDED)
    if flags.boolean(f"{MODEL}.mtp.enable", False):
        flags.allow_only(f"{MODEL}.mtp.enable_train", False, _NO_MTP)
    for role in (ACTOR, "critic", "actor_rollout_ref.ref"):
        _refuse_load_balancing_loss(flags, f"{role}.megatron")
    if any(flags.boolean(flag, False) for flag in flags.matching("*.megatron.use_dist_checkpointing")):
        recipe.differs(
            "dist_checkpointing_path is not read. If its weights differ, export them and set model.path."
        )


def _refuse_load_balancing_loss(flags: Flags, group: str) -> None:
    """Refuse the routers' auxiliary loss where it is on. verl turns it off, except with `vanilla_mbridge`."""
    kind = f"{group}.override_transformer_config.moe_router_load_balancing_type"
    coef = f"{group}.override_transformer_config.moe_aux_loss_coeff"
    weight = flags.value(coef)
    if flags.value(kind) is None:
        if weight and flags.boolean(f"{group}.vanilla_mbridge", False):
            flags.refuse(coef, _NO_ROUTER_LOSS)
    elif flags.value(kind) == "sinkhorn" or (flags.value(kind) != "none" and weight != 0):
        flags.refuse(kind, _NO_ROUTER_LOSS)
    flags.skip("the routers have no auxiliary loss, in verl too", kind, coef)
