"""Checks Miles's flags that map to no recipe key: some must keep one value, and the others are not needed."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags

_CUSTOM_CODE = "rlctl cannot call code that was written for Miles. See the recipe's [[tool]] and [plugin]"
_NO_DROPOUT = "rlctl trains with no dropout"

# `common.check_unmapped` describes both tables.
_FIXED: tuple[tuple[str, object, str], ...] = (
    ("--optimizer", "adam", "rlctl has only AdamW"),
    ("--loss-type", "policy_loss", 'only the policy loss is converted. See the algorithm "sft"'),
    ("--lr-warmup-init", 0, "rlctl's warm-up rises from 0"),
    ("--*-dropout", 0, _NO_DROPOUT),
    ("--moe-aux-loss-coeff", 0, "rlctl has no load-balancing loss"),
    ("--fp16", None, "rlctl computes in bfloat16 or float32"),
    ("--tool-key", "tools", "rlctl reads the column `tools`"),
    ("--multimodal-keys", None, "rlctl trains on text only"),
    ("--rollout-stop-token-ids", None, "rlctl stops at strings. Give the tokens' text in --rollout-stop"),
    ("--rollout-max-context-len", None, "rlctl limits the prompt and the completion separately"),
    ("--max-seq-len", None, "rlctl limits the prompt and the completion separately"),
    ("--partial-rollout", None, "rlctl finishes every completion in its step"),
    ("--fully-async", None, "leave it out, and see the recipe's rollout.max_staleness_steps"),
    ("--update-weights-interval", 1, "the sampler gets new weights after every step"),
    ("--use-rollout-logprobs", None, "rlctl always recomputes the old log-probs in the trainer"),
    ("--use-*-replay", None, "rlctl's trainer does not replay the sampler's choices"),
    ("--use-opsm", None, "rlctl has no such mask"),
    ("--use-opd", None, 'leave it out, and see the algorithm "distill"'),
    ("--start-rollout-id", 0, "rlctl cannot resume a Miles run"),
    ("--custom-*", None, _CUSTOM_CODE),
    ("--*-function-path", None, _CUSTOM_CODE),
)

_UNNEEDED = {
    "rlctl takes WANDB_API_KEY from the shell that submits": "--wandb-key",
    "rlctl trains with FSDP2": "--train-backend",
    "rlctl's optimizer is AdamW": "--optimizer",
    _NO_DROPOUT: "--*-dropout",
    common.FSDP_ONLY: "--*-parallel-size --sequence-parallel --dp-replicate-size --use-distributed-optimizer",
    common.ONLY_TUNES_SPEED: "--micro-batch-size --*max-tokens-per-gpu --use-dynamic-batch-size "
    "--balance-data --recompute-granularity --recompute-method --recompute-num-layers --offload "
    "--offload-train --offload-rollout --no-offload-* --overlap-* --use-precision-aware-optimizer "
    "--train-memory-margin-*",
    "rlctl has its own kernels": "--attn-implementation --attention-backend "
    "--bf16 --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 --transformer-impl --qkv-format "
    "--no-*-fusion --moe-*-fusion --moe-grouped-gemm --moe-token-dispatcher-type",
    "the architecture is read from the model's folder": "--spec --swiglu --num-layers --hidden-size "
    "--ffn-hidden-size --num-attention-heads --group-query-attention --num-query-groups --kv-channels "
    "--use-rotary-position-embeddings --position-embedding-type --rotary-base --rotary-percent "
    "--max-position-embeddings --disable-bias-linear --add-qkv-bias --normalization --norm-epsilon "
    "--vocab-size --qk-layernorm --untie-embeddings-and-output-weights --num-experts --moe-ffn-hidden-size "
    "--moe-layer-freq --moe-router-topk --moe-router-score-function --moe-router-dtype --model-name "
    "--megatron-to-hf-mode",
    "the model, and its reference, start from --hf-checkpoint": "--ref-load --load",
    common.RUN_KEEPS_CHECKPOINTS: "--save --save-hf --async-save",
    common.RUN_KEEPS_LOGS: "--save-debug-* --dump-details --log-* --use-wandb --wandb-* --disable-wandb-* "
    "--use-tensorboard --tb-* --tensorboard-dir --get-mismatch-metrics --observe-training-entropy",
    "rlctl does not pass a row's metadata to its own rewards": "--metadata-key",
    "the daemon runs Ray and the workers": "--num-gpus-per-node --cluster-backend --use-miles-router "
    "--use-fault-tolerance --rollout-health-check-* --distributed-timeout-minutes",
    "give the run's variables in env.set or env.secrets": "--train-env-vars",
    "it is for Miles's own tests": "--ci-*",
}


def is_fsdp(flags: Flags) -> bool:
    return flags.choice("--train-backend", "megatron", {"megatron": False, "fsdp": True})


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    common.check_unmapped(flags, _FIXED, _UNNEEDED)
    if not is_fsdp(flags) and not {"--attention-dropout", "--hidden-dropout"} <= flags.given.keys():
        recipe.differs("there is no dropout, whereas Megatron's default is 0.1.")
    for flag in ("--ref-load", "--load"):
        if flag in flags.given and flags.given[flag].text != recipe.get("model.path"):
            recipe.differs(f"{flag} is not read. If its weights differ, export them and set model.path.")
