"""How an agent's calls become token ids, replies and sequences. The sampler says what each test scripts."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import transformers

from rlctl.config.recipe import Recipe
from rlctl.config.schema.sampling import Sampling
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.common.trajectory import Completion, Key, Request, Trajectory, pack, unpack
from rlctl.engine.data.prompts import Prompt
from rlctl.engine.endpoint.types import ApiError, ChatMessage, ChatRequest, ToolCall
from rlctl.engine.rollout.agents.call_watch import CallWatch
from rlctl.engine.rollout.agents.chat_model import ChatModel
from rlctl.engine.rollout.agents.episode import AgentEpisode, TooManyRefusals
from rlctl.engine.rollout.agents.sequences import as_trajectory
from rlctl.system import liveness
from tests.support import dialogues
from tests.support.dialogues import Family, chatml
from tests.support.models import make_tokenizer

RECIPE = Recipe.model_validate({"model": {"path": "model"}, "agent": {"path": "agent.py"}})
TEMPLATE = Request(Key(1, "train", 1), [], 0, Sampling())
PLAIN = Family("{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>assistant:")


def tool(name):
    parameters = {"type": "object", "properties": {"a": {"type": "integer"}}}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}


def user(text):
    return ChatMessage("user", text)


def redact(text):
    return text.replace("hunter2", "***")


class Stage:
    """An episode whose model says `say(prompt, key)`, and then x until it stops or reaches its limit."""

    def __init__(self, say, family=dialogues.HERMES, context=2000, max_calls=20):
        self.tokenizer = tokenizer = make_tokenizer(family.template)
        marks = [
            transformers.AddedToken(mark, special=True, normalized=False) for mark in family.special.split()
        ]
        tokenizer.add_tokens(marks, special_tokens=True)
        stops = tokenizer.convert_tokens_to_ids(["</s>", *family.stops.split()])
        self.renderer = Renderer(tokenizer, RECIPE, stops, "")
        self.renderer.prepare_episodes()
        self.say, self.requests, self.delay = say, [], lambda prompt: 0
        self.model = ChatModel(self.renderer, self.sample, context, 200, redact)
        self.episode = AgentEpisode(self.model, TEMPLATE, max_calls)

    async def sample(self, request):
        self.requests.append(request)
        prompt = self.tokenizer.decode(request.prompt[: len(request.prompt) - request.position])
        await asyncio.sleep(self.delay(prompt))
        text = self.say(prompt, request.key) + "x" * 200
        tokens = self.tokenizer.encode(text, add_special_tokens=False)[request.position :][
            : request.max_tokens
        ]
        ends = [place + 1 for place, token in enumerate(tokens) if token in self.renderer.stop_tokens]
        tokens = tokens[: min(ends, default=None)]
        values = -np.arange(len(tokens), dtype=np.float32) - request.position
        return Completion(tokens, values, -values, "stop" if ends else "length")

    async def choices(self, *messages, **fields):
        (result,) = [result async for result in self.episode.complete(ChatRequest(list(messages), **fields))]
        return result.choices

    async def ask(self, *messages, **fields):
        return (await self.choices(*messages, **fields))[0].message

    def trajectory(self):
        return as_trajectory(TEMPLATE.key, self.episode.close(), self.episode.refusals, self.renderer, redact)

    def sequences(self):
        """Each sequence as text, with the tokens that are trained on between « and »."""
        return [
            "".join(
                ("«{}»" if segment.role == "model" else "{}").format(self.tokenizer.decode(segment.tokens))
                for segment in sequence.segments
            )
            for sequence in self.trajectory().sequences
        ]


def in_turn(*texts):
    remaining = iter(texts)
    return lambda prompt, key: next(remaining)


def by_key(prompt, key):
    return f"{int(key.uniforms(1)[0] * 1e6)}</s>"


CALLS = {
    "HERMES": ('<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call></s>', "<s>tool:2</s>"),
    "QWEN_XML": (
        "</think><tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter></function>\n</tool_call></s>",
        "<s>tool:2</s>",
    ),
    "GLM": ("<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call><|observation|>", "2"),
    "LLAMA": ('{"name": "add", "parameters": {"a": 1}}<|eot_id|>', "<s>ipython:2<|eot_id|>"),
    "MISTRAL": ('[TOOL_CALLS]add[ARGS]{"a": 1}</s>', "[TOOL_RESULTS]2[/TOOL_RESULTS]"),
    "OLDER_MISTRAL": (
        '[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}, "id": "abcdefghi"}]</s>',
        "[TOOL_RESULTS]abcdefghi=2[/TOOL_RESULTS]",
    ),
    "HARMONY": (
        ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>',
        "<|start|>functions.add<|message|>2<|end|>",
    ),
    "GEMMA": ("<|tool_call>call:add{a:1}<tool_call|><|tool_response>", "add=2<tool_response|>"),
    "OLMO": ("<function_calls>add(a=1)</function_calls></s>", "<s>environment:2<|im_end|>"),
}


@pytest.mark.parametrize("family", CALLS)
async def test_a_tool_result_extends_the_sampled_call_in_each_format(family):
    call, result = CALLS[family]
    stage = Stage(in_turn(call, "Done.</s>"), getattr(dialogues, family))
    (first,) = await stage.choices(user("Go."), tools=[tool("add")])
    assert first.finish == "tool_calls"
    assert [(name, json.loads(text)) for _, name, text in first.message.tool_calls] == [("add", {"a": 1})]
    echoed = ChatMessage("assistant", "", "", (ToolCall("own-id", "add", '{ "a":1 }'),))
    await stage.ask(user("Go."), echoed, ChatMessage("tool", "2", tool_call_id="own-id"), tools=[tool("add")])
    (sequence,) = stage.sequences()
    assert f"«{call}»{result}" in sequence and sequence.endswith("«Done.</s>»")


@pytest.mark.parametrize("family", CALLS)
@pytest.mark.parametrize("named", [None, "add"])
async def test_a_required_call_is_begun_for_the_model_and_its_beginning_is_not_trained_on(family, named):
    call = CALLS[family][0]

    def finish_the_call(prompt, key):
        begun = prompt.replace("\n</think>\n\n", "</think>")
        return call[max(count for count in range(len(call)) if begun.endswith(call[:count])) :]

    stage = Stage(finish_the_call, getattr(dialogues, family))
    tools = [tool("add"), tool("all")]
    reply = await stage.ask(user("Go."), tools=tools, tool_choice="required", required_tool=named)
    assert [(name, json.loads(text)) for _, name, text in reply.tool_calls] == [("add", {"a": 1})]
    trained = stage.sequences()[0].partition("«")[2]
    assert ("add" in trained) == (named is None) and (len(trained) < len(call) or family == "HARMONY")


async def test_a_named_call_that_is_malformed_has_the_models_text_as_its_arguments():
    stage = Stage(in_turn(" oops</s>"))
    reply = await stage.ask(user("Go."), tools=[tool("add")], tool_choice="required")
    assert [call[1:] for call in reply.tool_calls] == [("add", " oops")]


async def test_a_malformed_call_is_content_and_tool_choice_none_shows_no_tools():
    stage = Stage(lambda prompt, key: "<tool_call>{oops</tool_call></s>")
    assert await stage.ask(user("A"), tools=[tool("add")]) == (
        "assistant",
        "<tool_call>{oops</tool_call>",
        "",
        (),
        "",
    )
    await stage.ask(user("B"), tools=[tool("add")], tool_choice="none")
    assert ["add" in sequence for sequence in stage.sequences()] == [False, True]
    assert stage.trajectory().counts["tools/malformed"] == 1


async def test_a_template_without_tools_gets_calls_as_text_and_results_in_the_order_of_the_calls():
    stage = Stage(in_turn("Done.</s>"), PLAIN)
    calling = ChatMessage("assistant", "", "", (ToolCall("p", "add", '{"a": 1}'), ToolCall("q", "add", "{}")))
    results = [ChatMessage("tool", text, tool_call_id=id) for id, text in (("q", "second"), ("p", "first"))]
    await stage.ask(user("Go."), calling, *results, tools=[tool("add")])
    assert stage.sequences()[0].endswith(
        '<s>assistant:<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>\n'
        '<tool_call>{"name": "add", "arguments": {}}</tool_call></s>'
        "<s>tool:first</s><s>tool:second</s><s>assistant:«Done.</s>»"
    )


async def test_an_extension_keeps_sampled_ids_that_the_text_would_not_give_again():
    stage = Stage(in_turn("hm</think>\n\n  Yes<s></s>", "</think>No</s>"), Family(chatml(opening="<think>")))
    reply = await stage.ask(user("A"))
    assert (reply.content, reply.reasoning) == ("  Yes", "hm")
    await stage.ask(user("A"), ChatMessage("assistant", "Yes"), user("B</s>"))
    assert stage.sequences() == [
        "<s>user:A</s><s>assistant:<think>«hm</think>\n\n  Yes<s></s>»"
        "<s>user:B< /s></s><s>assistant:<think>«</think>No</s>»"
    ]


async def test_a_truncated_turn_is_closed_before_the_next_message():
    stage = Stage(in_turn("abcdef", "No</s>"))
    (choice,) = await stage.choices(user("A"), max_tokens=3)
    assert (choice.finish, choice.is_capped) == ("length", False)
    await stage.ask(user("A"), choice.message, user("B"))
    assert stage.sequences() == ["<s>user:A</s><s>assistant:«abc»</s><s>user:B</s><s>assistant:«No</s>»"]


async def test_branches_rewrites_and_sub_agents_train_each_completion_once_in_its_own_context():
    stage = Stage(in_turn("one</s>", "two</s>", "three</s>", "four</s>", "five</s>"))
    first = await stage.ask(user("A"))
    await stage.ask(user("A"), first, user("B"))
    await stage.ask(user("Sub"))
    await stage.ask(user("A"), first, user("Branch"))
    await stage.ask(user("A"), ChatMessage("assistant", "rewritten"), user("B"))
    assert stage.sequences() == [
        "<s>user:A</s><s>assistant:«one</s>»<s>user:B</s><s>assistant:«two</s>»",
        "<s>user:Sub</s><s>assistant:«three</s>»",
        "<s>user:A</s><s>assistant:one</s><s>user:Branch</s><s>assistant:«four</s>»",
        "<s>user:A</s><s>assistant:rewritten</s><s>user:B</s><s>assistant:«five</s>»",
    ]
    trajectory = stage.trajectory()
    assert [(call.completion, call.sequence, call.extends) for call in trajectory.agent.calls] == [
        *(("one", 0, None), ("two", 0, 0), ("three", 1, None), ("four", 2, 0), ("five", 3, None))
    ]
    assert trajectory.final_text == "five"
    assert [len(sequence.arrays["entropy"]) for sequence in trajectory.sequences] == [8, 6, 5, 5]


async def test_a_stop_string_ends_the_sampled_tokens_and_is_not_returned_or_matched_in_thinking():
    thinking = "<think>" + "END " * 10 + "</think>"
    stage = Stage(lambda prompt, key: thinking + "An answer. END and more")
    (choice,) = await stage.choices(user("A"), stop=("END", "more"))
    assert (choice.message.content, choice.finish) == ("An answer. ", "stop")
    assert [(request.position, request.max_tokens) for request in stage.requests] == [
        (0, 32),
        (32, 32),
        (64, 32),
    ]
    await stage.ask(user("A"), choice.message._replace(reasoning=""), user("B"), max_tokens=1)
    first, second = stage.sequences()
    assert first.endswith(f"«{thinking}An answer. END»") and "An answer. </s><s>user:B" in second
    assert stage.trajectory().sequences[0].arrays["entropy"].tolist() == list(range(len(thinking) + 14))


async def test_equal_calls_and_the_choices_of_a_call_differ_and_a_retry_does_not():
    stage = Stage(by_key)
    first, second = await stage.ask(user("A")), await stage.ask(user("A"))
    assert await stage.ask(user("A"), is_retry=True) == second != first
    assert len({choice.message for choice in await stage.choices(user("A"), n=3)} | {first, second}) == 5
    assert len(stage.sequences()) == 5


async def test_a_call_that_its_client_gave_up_on_is_found_again_or_else_not_trained_on():
    patient, impatient = Stage(by_key), Stage(by_key)
    impatient.delay = lambda prompt: 0.01
    for text in ("A", "Never again"):
        call = asyncio.create_task(impatient.ask(user(text)))
        await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
    assert await impatient.ask(user("A")) == await patient.ask(user("A"))
    assert impatient.sequences() == patient.sequences()


async def test_the_order_in_which_parallel_calls_arrive_and_end_changes_nothing():
    async def play(order):
        stage = Stage(lambda prompt, key: "same</s>" if "B" not in prompt else by_key(prompt, key))
        delays = iter(order * 2)
        stage.delay = lambda prompt: next(delays) / 500

        async def chain(number):
            opening = user("A" if number < 3 else "Other")
            await stage.ask(opening, await stage.ask(opening), user(f"B{number}"))

        await asyncio.gather(*map(chain, order))
        trajectory = stage.trajectory()
        return trajectory.segments, trajectory.text, trajectory.agent

    assert await play([0, 1, 2, 3]) == await play([3, 2, 1, 0]) == await play([2, 3, 0, 1])


async def test_limits_are_refused_with_their_codes_and_endless_refusals_end_the_episode():
    stage = Stage(lambda prompt, key: "", context=30, max_calls=3)
    (choice,) = await stage.choices(user("A"), max_tokens=100)
    assert (choice.completion_tokens, choice.is_capped) == (30 - len("_user:A__assistant:"), True)
    codes = []
    for text in ("A" * 12, "A" * 10**6, "B"):
        with pytest.raises(ApiError) as refusal:
            await stage.ask(user(text))
        stage.episode.note_refusal(refusal.value)
        codes.append(refusal.value.code)
    assert codes == ["context_length_exceeded", "context_length_exceeded", "max_calls_exceeded"]
    assert "maximum context length is 30 tokens" in stage.trajectory().agent.calls[1].error
    assert not stage.episode.failure.done()
    stage.episode.note_refusal(refusal.value)
    assert isinstance(stage.episode.failure.result(), TooManyRefusals)


async def test_messages_that_the_template_rejects_or_drops_are_refused():
    rejecting = Family(
        "{{ raise_exception('roles must alternate') if messages | length > 1 }}" + PLAIN.template
    )
    dropping = Family(PLAIN.template.replace("in messages", "in messages if m.role != 'system'"))
    for family, cause in ((rejecting, "roles must alternate"), (dropping, "message 1")):
        with pytest.raises(ApiError, match=cause):
            await Stage(by_key, family).ask(ChatMessage("system", "S"), user("A"))


async def test_a_stream_grows_by_suffixes_and_shows_no_part_of_a_call():
    text = "<think>" + "I wonder. " * 5 + "</think>" + "Let me add. " * 5 + CALLS["HERMES"][0]
    stage = Stage(lambda prompt, key: text)
    request = ChatRequest([user("A")], tools=[tool("add")], stream=True)
    snapshots = [result.choices[0].message async for result in stage.model.complete(request, TEMPLATE)]
    (whole,) = [result async for result in stage.model.complete(replace(request, stream=False), TEMPLATE)]
    assert snapshots[-1] == whole.choices[0].message and snapshots[-1].tool_calls
    assert all(snapshots[-1].content.startswith(message.content) for message in snapshots)
    assert all(snapshots[-1].reasoning.startswith(message.reasoning) for message in snapshots)
    assert len({message.content for message in snapshots}) > 3


async def test_a_secret_in_a_request_reaches_neither_the_tokens_nor_the_record():
    stage, tools = Stage(by_key), [tool("hunter2")]
    calling = ChatMessage("assistant", "", "", (ToolCall("p", "add", '{"a": "hunter2"}'),))
    opening = [user("hunter2"), calling, ChatMessage("tool", "hunter2", tool_call_id="p")]
    await stage.ask(*opening, await stage.ask(*opening, tools=tools), user("hunter2"), tools=tools)
    stage.episode.note_refusal(ApiError("hunter2"))
    assert stage.sequences()[0].count("***") == 5
    assert "hunter2" not in repr(stage.trajectory())


async def test_a_required_call_closes_the_thinking_that_a_template_opens_after_a_result():
    stage = Stage(in_turn("a:1}<tool_call|><|tool_response>"), dialogues.GEMMA)
    calling = ChatMessage("assistant", "", "", (ToolCall("p", "add", "{}"),))
    messages = user("Go."), calling, ChatMessage("tool", "2", tool_call_id="p")
    reply = await stage.ask(*messages, tools=[tool("add")], tool_choice="required")
    assert [call[1:] for call in reply.tool_calls] == [("add", '{"a": 1}')]
    assert "<|channel>thought\n<channel|><|tool_call>call:add{«" in stage.sequences()[0]


@pytest.mark.parametrize(
    ("family", "stop", "following"),
    [
        ("GLM", "<|user|>", "B"),
        ("GLM", "</s>", "<|user|>B"),
        ("GLM", "<|observation|>", "<|user|>B"),
        ("GEMMA", "</s>", "<|turn>user:B"),
        ("GEMMA", "<|tool_response>", "<turn|><|turn>user:B"),
    ],
)
async def test_a_users_message_keeps_its_role_whichever_token_ended_the_turn(family, stop, following):
    stage = Stage(lambda prompt, key: f"Yes{stop}", getattr(dialogues, family))
    await stage.ask(user("A"), await stage.ask(user("A")), user("B"))
    assert f"«Yes{stop}»{following}" in stage.sequences()[0]


async def test_opening_system_messages_are_joined_for_a_template_that_takes_only_one():
    only_first = Family(
        PLAIN.template.replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
    )
    for family, expected in ((only_first, "<s>system:S\n\nT</s>"), (PLAIN, "<s>system:S</s><s>system:T</s>")):
        stage = Stage(by_key, family)
        await stage.ask(ChatMessage("system", "S"), ChatMessage("system", "T"), user("A"))
        assert stage.sequences()[0].startswith(f"{expected}<s>user:A")


async def test_a_call_with_half_a_surrogate_pair_or_a_huge_number_is_answered_and_can_be_stored():
    calls = [("add\\ud83d", '{"a": "\\ud83d"}'), ("add", f'{{"a": {10**30}}}')]
    text = "".join(
        f'<tool_call>{{"name": "{name}", "arguments": {text}}}</tool_call>' for name, text in calls
    )
    stage = Stage(in_turn(f"{text}</s>"))
    reply = await stage.ask(user("A"), tools=[tool("add")])
    assert [call[1:] for call in reply.tool_calls] == calls
    assert unpack(pack(stage.trajectory()), Trajectory).agent == stage.trajectory().agent


async def test_a_judge_reads_the_first_calls_messages_with_their_examples_and_not_a_sub_agents():
    stage = Stage(by_key)
    opening = [user("An example"), ChatMessage("assistant", "Its answer"), user("The task")]
    await stage.ask(*opening)
    await stage.ask(user("Sub"))
    played = Prompt(1, [], None).as_played(stage.trajectory())
    assert [message["content"] for message in played.messages] == ["An example", "Its answer", "The task"]


async def test_an_agent_at_work_counts_as_progress_and_its_wait_for_the_model_does_not():
    def is_progressing():
        return liveness.progress() != liveness.progress()

    seen = []
    stage = Stage(lambda prompt, key: f"{seen.append(is_progressing())}</s>")
    watch = CallWatch(stage.episode, 3600)
    with watch.counting():
        seen.append(is_progressing())
        assert [result async for result in watch.complete(ChatRequest([user("A")]))]
        seen.append(is_progressing())
    assert [*seen, is_progressing()] == [True, False, True, False]


async def test_a_schema_that_the_parser_cannot_read_is_refused_and_does_not_end_the_run():
    stage, broken = Stage(in_turn(CALLS["QWEN_XML"][0]), dialogues.QWEN_XML), tool("add")
    broken["function"]["parameters"]["properties"]["a"] = {"$ref": 5}
    with pytest.raises(ApiError, match="invalid JSON schema"):
        await stage.ask(user("A"), tools=[broken])
    assert not stage.episode.failure.done()
