"""Relates the names of models and datasets on ModelScope, ms-swift's default, to the Hugging Face Hub's."""

import os
import re

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments

# The larger owners for which ms-swift's registry gives another name on the Hugging Face Hub, or none.
_MODELSCOPE_OWNERS = """
    AI-ModelScope LLM-Research modelscope swift iic damo DAMO_NLP ZhipuAI Shanghai_AI_Laboratory
    Tencent-Hunyuan 01ai OpenBMB TeleAI PaddlePaddle MiniMax openai-mirror nv-community OmniData wyj123456
    hjh0119 zouxuhong tastelikefeet""".split()  # noqa: SIM905
DATASETS = {
    "modelscope/gsm8k": "openai/gsm8k",
    "AI-ModelScope/MATH-lighteval": "DigitalLearningGmbH/MATH-lighteval",
    "AI-ModelScope/alpaca-gpt4-data-en": "vicgalle/alpaca-gpt4",
    "AI-ModelScope/alpaca-gpt4-data-zh": "llm-wizard/alpaca-gpt4-data-zh",
    "AI-ModelScope/alpaca-cleaned": "yahma/alpaca-cleaned",
    "liucong/Chinese-DeepSeek-R1-Distill-data-110k-SFT": "Congliu/Chinese-DeepSeek-R1-Distill-data-110k-SFT",
}


def uses_hugging_face(flags: Arguments) -> bool:
    flags.skip("rlctl's only hub is the Hugging Face Hub", "--use_hf")
    return flags.boolean("--use_hf", False) or flags.environment.get("USE_HF", "").lower() in ("1", "true")


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not os.path.exists(name)  # noqa: PTH110


def is_only_on_modelscope(name: str) -> bool:
    return name.partition("/")[0] in _MODELSCOPE_OWNERS


def set_model(flags: Arguments, recipe: RecipeBuilder, key: str, flag: str, name: str | None) -> None:
    """Set a key to the folder or the hub name of a model."""
    recipe.set(key, name, flag)
    if uses_hugging_face(flags) or not name or not is_hub_name(name):
        return
    if is_only_on_modelscope(name):
        flags.refuse(flag, "this is ModelScope's name. Give the Hugging Face Hub's name, or a local folder")
    recipe.differs(f"{name} comes from the Hugging Face Hub, and not from ModelScope.")


def set_revision(flags: Arguments, recipe: RecipeBuilder, key: str, flag: str) -> None:
    if uses_hugging_face(flags):
        recipe.copy(key, flags.text, flag)
    else:
        flags.allow_only(flag, "master", "it is a revision on ModelScope. Give --use_hf true and the Hub's")
        flags.skip("it is the default branch", flag)
