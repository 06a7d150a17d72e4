"""The chat template of a trained model, which renders prompts as the run did without the run's recipe."""

from pathlib import Path
from typing import Any

from rlctl.config.schema.data import Data
from rlctl.engine.models.files import load_tokenizer
from rlctl.run.plan import Plan


def trained_tokenizer(folder: Path, plan: Plan, trusted: bool) -> Any:
    """Load a run's tokenizer, for its export or for a run that starts from its weights."""
    tokenizer = load_tokenizer(folder, trusted)
    data = plan.recipe.data
    template = tokenizer.chat_template
    if data.chat_template == "none" or not template:
        tokenizer.chat_template = None
    elif isinstance(template, dict):
        tokenizer.chat_template = {name: _with_defaults(text, data) for name, text in template.items()}
    else:
        tokenizer.chat_template = _with_defaults(template, data)
    return tokenizer


def _with_defaults(template: str, data: Data) -> str:
    """Make `data.template_kwargs` and `data.system` the defaults, which a caller can still override."""
    defaults = ""
    for name, value in data.template_kwargs.items():
        if name.isidentifier() and name in template:
            defaults += _set_if(f"{name} is not defined or {name} is none", name, _literal(value))
    if data.system is not None:
        message = _literal({"role": "system", "content": data.system})
        defaults += _set_if("messages[0]['role'] != 'system'", "messages", f"[{message}] + messages | list")
    return defaults + template


def _set_if(condition: str, name: str, expression: str) -> str:
    """Return a conditional Jinja assignment. transformers has Jinja drop the line break after a tag."""
    return f"{{% if {condition} %}}{{% set {name} = {expression} %}}{{% endif %}}\n"


def _literal(value: Any) -> str:
    """Return a Jinja literal. `<` is escaped, because a template's formats are detected by its tags."""
    return repr(value).replace("<", r"\x3c")
