"""Small chat templates for each family's tool calls and thinking, and models that say what a test wants."""

from typing import NamedTuple

import numpy as np
import transformers

from rlctl.engine.common.trajectory import Completion
from rlctl.engine.workers.inference_worker import InferenceWorker
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.models import make_model, make_tokenizer
from tests.support.plays import tool_recipe


class Family(NamedTuple):
    template: str
    special: str = ""
    """The special tokens, separated by spaces."""
    stops: str = ""
    """The special tokens that the model's configuration lists as stop tokens, beside `</s>`."""


_TOOLS = "{% if tools %}{{ tools | map(attribute='function') | list | tojson }}{% endif %}"
_CALLS = "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
_ARGUMENTS = "{% for k, v in f.arguments.items() %}"


def chatml(call="", opening="", tools=_TOOLS):
    """`call` prints the function `f` of one call. `opening` ends the generation prompt."""
    return (
        tools + "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}" + _CALLS + call + "{% endfor %}</s>"
        "{% endfor %}{% if add_generation_prompt %}<s>assistant:" + opening + "{% endif %}"
    )


HERMES = Family(chatml("<tool_call>{{ f | tojson }}</tool_call>"), "<tool_call> </tool_call>")
QWEN_XML = Family(
    chatml(
        "<tool_call>\n<function={{ f.name }}>" + _ARGUMENTS + "<parameter={{ k }}>\n{{ v }}\n</parameter>"
        "{% endfor %}</function>\n</tool_call>",
        opening="<think>",
    )
)
GLM = Family(
    _TOOLS + "{% for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>{{ m.content }}"
    f"{_CALLS}<tool_call>{{{{ f.name }}}}{_ARGUMENTS}"
    "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}",
    "<|user|> <|assistant|> <|observation|> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> "
    "</arg_value>",
    "<|user|>",
)
LLAMA = Family(
    _TOOLS + "{% for m in messages %}<s>{{ 'ipython' if m.role == 'tool' else m.role }}:{{ m.content }}"
    f"{_CALLS}"
    "{% if not loop.first %}{{ raise_exception('one call only') }}{% endif %}"
    "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}{% endfor %}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}",
    "<|eot_id|> <|eom_id|> <|python_tag|>",
    "<|eot_id|>",
)


def _mistral(calls, result):
    return Family(
        _TOOLS + "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]" + result + "[/TOOL_RESULTS]"
        "{% else %}{{ m.content }}" + calls + "</s>{% endif %}{% endfor %}",
        "[INST] [/INST] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]",
    )


MISTRAL = _mistral(
    _CALLS + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}{% endfor %}", "{{ m.content }}"
)
OLDER_MISTRAL = _mistral(
    _CALLS + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ dict(f, id=c.id) | tojson }}"
    "{{ ']' if loop.last }}{% endfor %}",
    "{% if m.tool_call_id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "{{ m.tool_call_id }}={{ m.content }}",
)
HARMONY = Family(
    _TOOLS + "{% for m in messages %}<|start|>{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}functions."
    "{{ (messages | selectattr('tool_calls') | list)[-1].tool_calls[0].function.name }}"
    "<|message|>{{ m.content }}<|end|>"
    "{% else %}{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
    "<|return|>",
)
GEMMA = Family(
    _TOOLS + "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|tool_response>{{ m.name }}={{ m.content }}<tool_response|>"
    "{% else %}<|turn>{{ m.role }}:{{ m.content }}"
    f"{_CALLS}"
    "<|tool_call>call:{{ f.name }}{{ '{' }}" + _ARGUMENTS + "{{ k }}:"
    """{% if v is string %}<|"|>{{ v }}<|"|>{% else %}{{ v }}{% endif %}{{ ',' if not loop.last }}"""
    "{% endfor %}}<tool_call|>{% endfor %}{{ '<turn|>' if not m.tool_calls }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<|channel>thought\n' if messages[-1].role == 'tool' else '<|turn>assistant:' }}{% endif %}",
    '<|turn> <turn|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|> <|channel> <channel|>',
    "<turn|>",
)
OLMO = Family(
    _TOOLS + "{% for m in messages %}<s>{{ 'environment' if m.role == 'tool' else m.role }}:{{ m.content }}"
    f"{_CALLS}"
    "{{ '<function_calls>' if loop.first else '\n' }}{{ f.name }}(" + _ARGUMENTS + "{{ k }}={{ v | tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %}){{ '</function_calls>' if loop.last }}{% endfor %}"
    "{{ '</s>' if loop.last and m.role == 'assistant' else '<|im_end|>' }}"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}",
    "<|im_end|> <function_calls> </function_calls>",
    "<|im_end|>",
)


def make_family_model(folder, family):
    tokenizer = make_tokenizer(family.template)
    marks = [transformers.AddedToken(mark, special=True, normalized=False) for mark in family.special.split()]
    tokenizer.add_tokens(marks, special_tokens=True)
    make_model(folder, vocab_size=len(tokenizer), stops=0, max_position_embeddings=4096)
    stops = tokenizer.convert_tokens_to_ids(["</s>", *family.stops.split()])
    transformers.GenerationConfig(eos_token_id=stops).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def evaluation_recipe(folder, tools, count=1, **tables):
    usual = {
        "rows": [{"question": "Go.", "answer": "12"}] * count,
        "algorithm": {"type": "eval"},
        "data": {"train": None, "eval": "rows.jsonl", "max_prompt_tokens": 2000},
        "rollout": {"prompts_per_step": None, "samples_per_prompt": None, "max_response_tokens": 1000},
        "episode": {"describe_tools": True},
        "reward": [{"type": "exact"}],
        "train": None,
    }
    return tool_recipe(folder, folder / "model", tools, **usual | tables)


def evaluate(recipe, monkeypatch, tokenizer, *episodes):
    """One sample for each list of turns. A turn ends at the first of the run's stop tokens, as a sampled turn
    does, and is truncated if it has none."""
    folder = local.stage(recipe)
    stop_tokens = Plan.read(folder.plan).model.stop_tokens

    def say(request):
        tokens = tokenizer.encode(episodes[request.key.prompt][request.key.turn], add_special_tokens=False)
        ends = [place + 1 for place, token in enumerate(tokens) if token in stop_tokens]
        tokens = tokens[: min(ends, default=None)]
        values = np.full(len(tokens), -5.5, np.float32)
        return Completion(tokens, values, -values, "stop" if ends else "length")

    monkeypatch.setattr(
        InferenceWorker,
        "sample",
        lambda self, requests, *_: {id: say(request) for id, request in requests.items()},
    )
    result = local.attempt(folder)
    assert result.state == "succeeded", result.end
    return result.samples(0, eval=True)
