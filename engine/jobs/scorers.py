"""The checks of teachers and reward models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from rlctl.config.algorithms.distill import DistillSettings
from rlctl.config.recipe import Recipe
from rlctl.config.schema.teacher import Teacher
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.models import files
from rlctl.engine.models.model_info import check_tensors, read_model_info
from rlctl.errors import BadInput
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Inputs, ModelInfo, Plan


@contextmanager
def speaking_of(name: str, key: str = "") -> Iterator[None]:
    """What is said of the key `model.KEY` is meant for `NAME.KEY`, or for another `key` of that table."""
    try:
        yield
    except BadInput as error:
        place = name + error.place.removeprefix("model") if error.place.startswith("model.") else error.place
        raise BadInput(f"{name}.{key}" if key else place, error.cause, error.fix) from None


def examine(
    recipe: Recipe, inputs: Inputs, folder: RunFolder, tokenizer: Callable[[], Any], *, weights: bool
) -> dict[str, ModelInfo]:
    """`tokenizer` loads the policy's, and `weights` downloads the weights of hub models.

    A fork keeps those of its parent's models that it has not changed.
    """
    _require_a_teacher_for_each_row(recipe, folder)
    before = inputs.recipe.scorers if isinstance(inputs, Plan) else {}
    found = {}
    for name, settings in recipe.scorers.items():
        with speaking_of(name):
            if isinstance(inputs, Plan) and before.get(name) == settings:
                found[name] = inputs.scorers[name]
            elif isinstance(settings, Teacher):
                found[name] = _teacher(settings, tokenizer(), weights=weights)
            else:
                from rlctl.engine.rewards import models

                found[name] = models.examine(settings, weights=weights)
    _require_something_to_learn(recipe, inputs, [found[f"teacher.{n}"] for n in range(len(recipe.teacher))])
    return found


def with_teachers_stop_tokens(model: ModelInfo, scorers: dict[str, ModelInfo], notes: list[str]) -> ModelInfo:
    """A base model learns to end its replies as its teacher does, and would otherwise run on past that."""
    theirs = {id for name, one in scorers.items() if name.startswith("teacher.") for id in one.stop_tokens}
    if more := sorted(theirs - set(model.stop_tokens)):
        notes.append(f"the model will also stop where its teacher does, at the ids {more}")
    return msgspec.structs.replace(model, stop_tokens=model.stop_tokens + more)


def _teacher(settings: Teacher, own_tokenizer: Any, *, weights: bool) -> ModelInfo:
    folder, revision = files.locate(settings)
    tokenizer = files.load_tokenizer(folder, settings.trust_remote_code)
    _require_the_same_tokens(own_tokenizer, tokenizer)
    model = read_model_info(folder, revision, tokenizer, settings.trust_remote_code)
    if weights and revision:
        model = files.fetch_weights(settings.path, model)
    if weights or not revision:
        check_tensors(model)
    return model


def _require_the_same_tokens(own: Any, theirs: Any) -> None:
    """A teacher reads and scores the student's ids as they are."""
    first, second = ({id: token for token, id in one.get_vocab().items()} for one in (own, theirs))
    if differing := sorted(id for id in first.keys() | second.keys() if first.get(id) != second.get(id)):
        shown = (repr(one[differing[0]])[:40] if differing[0] in one else "absent" for one in (first, second))
        raise BadInput(
            "model.path",
            f"its tokenizer differs from the model's in {len(differing):,} ids: {differing[0]} is "
            + "{} for the model, and {} for the teacher".format(*shown),
            "Use a teacher with the same tokenizer, as the sizes of one family have.",
        )


def _require_a_teacher_for_each_row(recipe: Recipe, folder: RunFolder) -> None:
    column, known = recipe.data.teacher_key, [key for teacher in recipe.teacher for key in teacher.key]
    for split in ("train", "eval")[: 1 + recipe.algorithm.evaluates_with_teachers] if known else ():
        for value, row in Prompts(folder.prompts(split)).values(column).items():
            if value not in known:
                raise BadInput(
                    f"data.{split}, row {row}",
                    f"column {column!r} is {value!r:.80}, and no teacher has this key",
                    f"Add it to a teacher's key, or mend the row. The keys are: {', '.join(known)}.",
                )


def _require_something_to_learn(recipe: Recipe, inputs: Inputs, teachers: list[ModelInfo]) -> None:
    own, algorithm = inputs.model, recipe.algorithm

    def is_the_student(one: ModelInfo) -> bool:  # a hub model's weights may not be here yet
        on_disk = any(Path(own.folder).glob("model*.safetensors"))
        return one.folder == own.folder or (on_disk and one.fingerprint == own.fingerprint)

    alone = isinstance(algorithm, DistillSettings) and not algorithm.task_rewards and not inputs.source
    if alone and recipe.rollout.temperature == 1 and all(map(is_the_student, teachers)):
        raise BadInput(
            "teacher.0.path",
            "the teacher is the starting model, so the loss is 0 and nothing would be learnt",
            'Use another teacher, set algorithm.task_rewards, or use algorithm.type = "sdpo".',
        )
