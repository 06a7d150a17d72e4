"""The prefixes of verl's most used configuration groups."""

MODEL = "actor_rollout_ref.model"
ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
OPTIM = f"{ACTOR}.optim"
