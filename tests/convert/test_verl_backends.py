"""`convert verl` with Megatron, VeOmni and TorchTitan, whose keys and defaults are those of verl 0.9.1."""

import pytest

from tests.convert.test_verl import GAE, GRPO, among, converted
from tests.support import launches
from tests.support.launches import ACTOR, MODEL, ROLLOUT, under
from tests.support.refusals import assert_names

MEGATRON = "model_engine=megatron"
VEOMNI = "model_engine=veomni"
OPTIM = f"{ACTOR}.optim"
OVERRIDE = f"{OPTIM}.override_optimizer_config"
TRANSFORMER = f"{ACTOR}.megatron.override_transformer_config"
LORA = f"{MEGATRON} {MODEL}.lora.rank=8"


@pytest.mark.parametrize(
    "choice", [MEGATRON, f"{ACTOR}.model_engine=megatron", "--config-name=ppo_megatron_trainer.yaml"]
)
def test_megatrons_pipeline_and_kernels_leave_the_recipe_as_it_is(choice):
    idle = [
        choice,
        *under(OPTIM, "optimizer=adam use_precision_aware_optimizer=True weight_decay_incr_style=linear"),
        *under(
            f"{ACTOR}.megatron", "pipeline_model_parallel_size=2 dtype=bfloat16 router_replay.mode=disabled"
        ),
        *under(TRANSFORMER, "recompute_method=uniform apply_rope_fusion=True moe_router_dtype=fp32"),
        *under(TRANSFORMER, "num_layers_in_last_pipeline_stage=3 moe_token_dispatcher_type=flex"),
        f"{TRANSFORMER}.moe_aux_loss_coeff=0.01",  # verl sets the load balancing type to "none"
        f"{ROLLOUT}.moe_tensor_parallel_size=2",
    ]
    result = converted(*idle)
    assert result.keys == converted().keys
    assert list(result.unneeded) == [flag.partition("=")[0] for flag in idle]


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (
            f"{MEGATRON} {OPTIM}.lr_decay_style=linear {OPTIM}.min_lr=1e-7 {OVERRIDE}.adam_beta2=0.95 "
            f"{OVERRIDE}.adam_eps=1e-15",
            {
                "train.schedule": "linear",
                "train.min_lr": 1e-7,
                "train.betas": [0.9, 0.95],
                "train.eps": 1e-15,
            },
        ),
        (
            f"{MEGATRON} {OPTIM}.lr_decay_steps=200 {OPTIM}.lr_warmup_steps_ratio=0.1",
            {"train.schedule": "constant", "train.warmup_steps": 20},
        ),
        (f"{MEGATRON} {TRANSFORMER}.recompute_granularity=full", {"train.gradient_checkpointing": True}),
        (f"{LORA} {MODEL}.lora.target_modules=[linear_fc1]", {"lora.targets": ["gate_proj", "up_proj"]}),
        (LORA, {"lora.rank": 8, "lora.alpha": 32}),
        (
            f"{VEOMNI} {ACTOR}.veomni.moe_implementation=fused",
            {"train.schedule": "cosine", "train.min_lr": 0},
        ),
        (f"{VEOMNI} {OPTIM}.lr_min=1e-7 {OPTIM}.optimizer=adamw", {"train.min_lr": 1e-7}),
        (f"{VEOMNI} {ACTOR}.veomni.mixed_precision=False", {"train.master_dtype": "bfloat16"}),
        (f"{VEOMNI} {ACTOR}.veomni.enable_fsdp_offload=True", {"train.offload": ["parameters", "optimizer"]}),
        (
            f"model_engine=torchtitan {OPTIM}.min_lr_factor=0.5",
            {"train.schedule": "linear", "train.min_lr": 5e-7},
        ),
    ],
)
def test_a_backends_own_keys_and_defaults_are_followed(flags, wanted):
    assert among(converted(*flags.split()).keys, wanted) == wanted


@pytest.mark.parametrize(
    ("backend", "flag"), [(MEGATRON, f"{OPTIM}.betas=[0.8,0.9]"), (VEOMNI, f"{OPTIM}.lr_warmup_steps=10")]
)
def test_a_flag_that_verl_does_not_pass_to_the_backend_is_ignored_and_pointed_out(backend, flag):
    result = converted(backend, flag)
    assert result.keys == converted(backend).keys
    assert_names("\n".join(result.differences), flag.partition("=")[0])


@pytest.mark.parametrize(
    "flags",
    [
        *(f"{MEGATRON} {flag}" for flag in under(OPTIM, "optimizer=muon lr_decay_style=WSD")),
        *(f"{MEGATRON} {flag}" for flag in under(f"{ACTOR}.megatron", "router_replay.mode=R2 dtype=float16")),
        *(
            f"{MEGATRON} {flag}"
            for flag in under(TRANSFORMER, "moe_z_loss_coeff=0.001 fp8=e4m3 num_layers=2")
        ),
        f"{MEGATRON} {TRANSFORMER}.moe_router_load_balancing_type=aux_loss",
        f"{MEGATRON} {ACTOR}.megatron.vanilla_mbridge=True {TRANSFORMER}.moe_aux_loss_coeff=0.01",
        f"{MEGATRON} {OPTIM}.lr_decay_style=cosine {OPTIM}.lr_decay_steps=7",
        f"{MEGATRON} {OPTIM}.lr_warmup_steps=5 {OPTIM}.lr_warmup_init=1e-7",
        f"{MEGATRON} {MODEL}.mtp.enable=True {MODEL}.mtp.enable_train=True",
        f"{MEGATRON} {GAE} critic.optim.lr_decay_style=cosine",
        f"{MEGATRON} {MODEL}.lora_rank=8",
        *(f"{LORA} {flag}" for flag in under(f"{MODEL}.lora", "type=dora dropout=0.1 adapter_path=/old")),
        f"{VEOMNI} {OPTIM}.lr_decay_ratio=0.5",
        f"{OPTIM}.lr_decay_style=cosine",
        f"{MODEL}.lora.rank=8",
        "model_engine=mine",
    ],
)
def test_what_would_change_the_result_is_refused_by_name(flags):
    assert list(launches.refused("verl", *GRPO, *flags.split())) == [flags.split()[-1].partition("=")[0]]


def test_veomnis_critic_is_refused_for_its_default_cosine_schedule():
    assert list(launches.refused("verl", *GRPO, VEOMNI, GAE)) == ["critic.optim.lr_scheduler_type"]


def test_a_sparse_attentions_indexer_is_refused_only_with_a_loss():
    group = f"+{ACTOR}.megatron.override_transformer_config"
    flags = under(group, "dsa_indexer_use_sparse_loss=True dsa_indexer_loss_coeff=0.0")
    assert converted(*flags).keys == converted().keys
    assert len(launches.refused("verl", *GRPO, *flags, f"{group}.dsa_indexer_loss_coeff=0.1")) == 1
