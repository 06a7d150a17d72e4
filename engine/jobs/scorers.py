"""Checks a run's teachers and reward models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from rlctl.config.layout_keys import is_layout_key
from rlctl.config.recipe import Recipe
from rlctl.config.schema.teacher import Teacher
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.models import files
from rlctl.engine.models.model_info import check_tensors, read_model_info
from rlctl.errors import BadInput
from rlctl.fields import Table
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Inputs, ModelInfo, Plan


@contextmanager
def errors_at(name: str, key: str = "") -> Iterator[None]:
    """Report an error about `model.KEY` at `NAME.KEY`. With `key`, report every error at that key."""
    try:
        yield
    except BadInput as error:
        place = name + error.place.removeprefix("model") if error.place.startswith("model.") else error.place
        raise BadInput(f"{name}.{key}" if key else place, error.cause, error.fix) from None


def examine(
    recipe: Recipe, inputs: Inputs, folder: RunFolder, tokenizer: Callable[[], Any], *, weights: bool
) -> dict[str, ModelInfo]:
    """Read the model info of each teacher and reward model. A fork reuses the info of unchanged models.

    `tokenizer` loads the policy's tokenizer, and `weights` says whether to download the weights of hub
    models.
    """
    _require_a_teacher_for_each_row(recipe, folder)
    parent_scorers = inputs.recipe.scorers if isinstance(inputs, Plan) else {}
    infos = {}
    for name, settings in recipe.scorers.items():
        with errors_at(name):
            if isinstance(inputs, Plan) and _is_unchanged(name, parent_scorers.get(name), settings):
                infos[name] = inputs.scorers[name]
            elif isinstance(settings, Teacher):
                infos[name] = _teacher(settings, tokenizer(), weights=weights)
            else:
                from rlctl.engine.rewards import models

                infos[name] = models.examine(settings, weights=weights)
    _require_something_to_learn(recipe, inputs, [infos[name] for name in recipe.teachers])
    return infos


def _is_unchanged(name: str, before: Table | None, after: Table) -> bool:
    """Whether two tables differ in their layout at most. The model's files need then not be found again."""
    layout = {key for key in type(after).model_fields if is_layout_key(f"{name}.{key}")}
    return before is not None and before.model_dump(exclude=layout) == after.model_dump(exclude=layout)


def with_teachers_stop_tokens(model: ModelInfo, scorers: dict[str, ModelInfo], notes: list[str]) -> ModelInfo:
    """Add the teachers' stop tokens. A base model learns to end as its teacher does, and must stop there."""
    teachers = [scorer for name, scorer in scorers.items() if name.startswith("teacher.")]
    added = sorted({token for teacher in teachers for token in teacher.stop_tokens} - set(model.stop_tokens))
    if added:
        notes.append(f"the model will also stop where its teacher does, at the ids {added}")
    return msgspec.structs.replace(model, stop_tokens=model.stop_tokens + added)


def _teacher(settings: Teacher, policy_tokenizer: Any, *, weights: bool) -> ModelInfo:
    folder, revision = files.locate(settings)
    tokenizer = files.load_tokenizer(folder, settings.trust_remote_code)
    _require_the_same_tokens(policy_tokenizer, tokenizer)
    model = read_model_info(folder, revision, tokenizer, settings.trust_remote_code)
    if weights and revision:
        model = files.fetch_weights(settings.path, model)
    if weights or not revision:
        check_tensors(model)
    return model


def _require_the_same_tokens(policy_tokenizer: Any, teacher_tokenizer: Any) -> None:
    """Refuse different vocabularies, because a teacher scores the policy's token ids as they are."""
    policy = {token_id: token for token, token_id in policy_tokenizer.get_vocab().items()}
    teacher = {token_id: token for token, token_id in teacher_tokenizer.get_vocab().items()}
    differing = {token_id for token_id, _ in policy.items() ^ teacher.items()}
    if differing:
        first = min(differing)
        in_policy, in_teacher = (
            repr(tokens[first])[:40] if first in tokens else "absent" for tokens in (policy, teacher)
        )
        raise BadInput(
            "model.path",
            f"its tokenizer differs from the model's in {len(differing):,} ids: {first} is "
            f"{in_policy} for the model, and {in_teacher} for the teacher",
            "Use a teacher with the same tokenizer, such as a larger model of the same family.",
        )


def _require_a_teacher_for_each_row(recipe: Recipe, folder: RunFolder) -> None:
    column = recipe.data.teacher_key
    known = [key for teacher in recipe.teacher for key in teacher.key]
    if not known:
        return
    splits = ("train", "eval") if recipe.algorithm.evaluates_with_teachers else ("train",)
    for split in splits:
        for value, row in Prompts(folder.prompts(split)).values(column).items():
            if value not in known:
                raise BadInput(
                    f"data.{split}, row {row}",
                    f"column {column!r} is {value!r:.80}, and no teacher has this key",
                    f"Add it to a teacher's key, or fix the row. The keys are: {', '.join(known)}.",
                )


def _require_something_to_learn(recipe: Recipe, inputs: Inputs, teachers: list[ModelInfo]) -> None:
    policy = inputs.model

    def is_the_policy(teacher: ModelInfo) -> bool:  # a hub model's weights may not be here yet
        on_disk = any(Path(policy.folder).glob("model*.safetensors"))
        return teacher.folder == policy.folder or (on_disk and teacher.fingerprint == policy.fingerprint)

    learns_only_from_teachers = (
        teachers and not recipe.algorithm.needs_reward(recipe) and not inputs.start_kind
    )
    if learns_only_from_teachers and recipe.rollout.temperature == 1 and all(map(is_the_policy, teachers)):
        raise BadInput(
            "teacher.0.path",
            "the teacher is the starting model, so the loss is 0 and nothing would be learned",
            'Use another teacher, set algorithm.task_rewards, or use algorithm.type = "sdpo".',
        )
