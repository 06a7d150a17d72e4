"""Miles's flags that no key of a recipe comes from: those that must keep one value, and the harmless ones."""

from rlctl.convert import common
from rlctl.convert.draft import Draft
from rlctl.convert.flags import Flags

_OWN_CODE = "rlctl cannot call code that was written for Miles. See the recipe's [[tool]] and [plugin]"
_NO_DROPOUT = "rlctl trains with no dropout"

# A pattern, the one value that rlctl can honour, and why it cannot honour another. With None, there is none.
_FIXED: tuple[tuple[str, object, str], ...] = (
    ("--optimizer", "adam", "rlctl has only AdamW"),
    ("--loss-type", "policy_loss", 'only the policy loss is converted. See the algorithm "sft"'),
    ("--lr-warmup-init", 0, "rlctl's warm-up rises from 0"),
    ("--*-dropout", 0, _NO_DROPOUT),
    ("--moe-aux-loss-coeff", 0, "rlctl has no load-balancing loss"),
    ("--fp16", None, "rlctl computes in bfloat16 or float32"),
    ("--tool-key", "tools", "rlctl reads the column `tools`"),
    ("--multimodal-keys", None, "rlctl trains on text only"),
    ("--rollout-stop*", None, "a reply ends only at an end-of-sequence token"),
    ("--rollout-max-context-len", None, "rlctl limits the prompt and the reply each on its own"),
    ("--max-seq-len", None, "rlctl limits the prompt and the reply each on its own"),
    ("--partial-rollout", None, "rlctl finishes every reply in its step"),
    ("--fully-async", None, "leave it out, and see the recipe's rollout.max_staleness_steps"),
    ("--update-weights-interval", 1, "the sampler gets new weights after every step"),
    ("--use-rollout-logprobs", None, "rlctl's ratio is always to the trainer's own log-probability"),
    ("--use-*-replay", None, "rlctl's trainer does not replay the sampler's choices"),
    ("--use-opsm", None, "rlctl has no such mask"),
    ("--use-opd", None, 'leave it out, and see the algorithm "distill"'),
    ("--start-rollout-id", 0, "rlctl cannot resume a run of Miles's"),
    ("--custom-*", None, _OWN_CODE),
    ("--*-function-path", None, _OWN_CODE),
)

_HARMLESS = {
    "rlctl takes WANDB_API_KEY from the shell that submits": "--wandb-key",
    "rlctl trains with FSDP2": "--train-backend",
    "rlctl's optimizer is AdamW": "--optimizer",
    _NO_DROPOUT: "--*-dropout",
    common.LAYOUT: "--*-parallel-size --sequence-parallel --dp-replicate-size --use-distributed-optimizer",
    common.SPEED: "--micro-batch-size --*max-tokens-per-gpu --use-dynamic-batch-size --balance-data "
    "--recompute-granularity --recompute-method --recompute-num-layers --offload --offload-train "
    "--offload-rollout --no-offload-* --overlap-* --use-precision-aware-optimizer --train-memory-margin-*",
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
    common.FOLDER: "--save --save-hf --async-save",
    common.RECORDS: "--save-debug-* --dump-details --log-* --use-wandb --wandb-* --disable-wandb-* "
    "--use-tensorboard --tb-* --tensorboard-dir --get-mismatch-metrics --observe-training-entropy",
    "rlctl does not pass a row's metadata to its own rewards": "--metadata-key",
    "the daemon runs Ray and the workers": "--num-gpus-per-node --cluster-backend --use-miles-router "
    "--use-fault-tolerance --rollout-health-check-* --distributed-timeout-minutes",
    "give the run's variables in env.set or env.secrets": "--train-env-vars",
    "it is for Miles's own tests": "--ci-*",
}


def is_fsdp(flags: Flags) -> bool:
    return flags.choice("--train-backend", "megatron", {"megatron": False, "fsdp": True})


def convert(flags: Flags, draft: Draft) -> None:
    common.account_for(flags, _FIXED, _HARMLESS)
    if not is_fsdp(flags) and not {"--attention-dropout", "--hidden-dropout"} <= {*flags.given}:
        draft.differs("there is no dropout, where Megatron's default is 0.1.")
    for flag in ("--ref-load", "--load"):
        if flag in flags.given and flags.given[flag].text != draft.get("model.path"):
            draft.differs(
                f"{flag} is not read. If it has other weights, set model.path to an export of them."
            )
