"""A native sampler whose layers or experts are on several ranks, against one rank with the whole model."""

import asyncio
import itertools
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.faults import Fault, OutOfMemory
from rlctl.engine.common.trajectory import Trajectory
from rlctl.engine.inference.native.speculation.ngram import NgramTable
from rlctl.engine.rollout.dispatch import Dispatcher
from rlctl.engine.workers.interface import Teacher, Worker
from rlctl.engine.workers.parts import generator
from rlctl.engine.workers.pools import Pool
from rlctl.engine.workers.replicas import Replicas
from rlctl.engine.workers.roles import open_worker
from rlctl.engine.workers.rpc import Call
from rlctl.run.events import Segment
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.models import make_model
from tests.support.ranks import peak_bytes_in_loading, values_held
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import distance
from tests.support.refusals import refused
from tests.support.sampling import as_bits, requests

EVAL = {"algorithm": {"type": "eval"}, "data": {"train": None, "eval": "rows.jsonl"}, "train": None}


@pytest.fixture
def ranks(four_ranks):
    yield four_ranks
    four_ranks.undo_patches()


def split(table, stages, spread):
    return f"{table}.pipeline_parallel={stages}", f"{table}.expert_parallel={spread}"


def make_ranks_differ(worker):
    """Give each rank its own clock, free memory and n-grams. A CPU also runs ahead of the host."""
    rank, device = dist.get_rank(), worker._loader.device
    ticks = itertools.count(step=0.04 + 0.01 * rank)
    mock.patch.object(generator, "time", mock.Mock(time, monotonic=lambda: next(ticks))).start()
    if rank == 0:
        mock.patch.object(NgramTable, "insert").start()
        device.spare_memory = lambda: 1
    device.is_async, device.decode_steps = True, 2


async def two_turns(group, batch):
    dispatcher = Dispatcher(group)

    async def play(request):
        first = await dispatcher.sample(replace(request, may_continue=True))
        prompt, key = [*request.prompt, *first.tokens, 5], request.key._replace(turn=1)
        return first, await dispatcher.sample(replace(request, key=key, prompt=prompt, max_tokens=3))

    return [turn for turns in await asyncio.gather(*map(play, batch)) for turn in turns]


async def interrupted(group, request):
    """Interrupt a completion as a weight sync does, and resume it."""
    assert not await group.call(0, Worker.sample, {0: request}, [])
    (part,) = (await group.call(0, Worker.sample, {}, [], interrupt=True)).values()
    assert part.tokens
    return part.followed_by(await Dispatcher(group).sample(replace(request, resumed=part.tokens)))


@pytest.mark.parametrize("accelerator", local.ACCELERATORS)
@pytest.mark.parametrize(
    ("architecture", "layers", "stages", "spread", "share"),
    [("qwen3", 5, 4, 1, 0.45), ("qwen3_5_moe", 2, 2, 2, 0.6), ("gpt_oss", 2, 1, 2, 0.9)],
)
def test_a_replica_samples_the_bits_of_one_rank(
    architecture, layers, stages, spread, share, accelerator, ranks, tmp_path
):
    """`share` bounds the part of the model's parameters that a rank holds."""
    model = make_model(tmp_path / "model", architecture, stops=0, num_hidden_layers=layers)
    rollout = {"max_response_tokens": 64, "prompts_per_step": None, "samples_per_prompt": None}
    rollout |= {"speculation": "ngram", "max_batch_size": 16}
    recipe = write_recipe(tmp_path, model, rollout=rollout, resources={"accelerator": accelerator}, **EVAL)
    batch = requests([2, 60, 62], 2, temperature=0.1, max_tokens=12)
    batch += [replace(request, stop=("e", "1")) for request in requests([5], top_k=20, max_tokens=12)]

    alone = open_worker(local.plan_of(recipe), "trainer", 0, None, {})
    alone.load_models(settings := alone.tune())
    expected = asyncio.run(two_turns(local.LocalGroup(alone), batch))

    plan = local.plan_of(recipe, "resources.devices_per_node=4", *split("rollout", stages, spread))
    ranks.open(plan).on_all(make_ranks_differ)
    ranks.on_all("load_models", settings)
    replicas = Replicas(ranks, stages * spread)
    assert as_bits(asyncio.run(two_turns(replicas, batch))) == as_bits(expected)
    longer = replace(batch[0], max_tokens=40, sampling=Sampling(2.0))
    assert as_bits([asyncio.run(interrupted(replicas, longer))]) == as_bits(local.sample_all(alone, [longer]))
    assert max(ranks.on_all(values_held)) < share * plan.model.shape.parameters


def test_no_rank_has_the_whole_model_at_any_moment_of_loading(ranks, tmp_path):
    """A rank has a quarter of the experts and half of the rest, and reads one layer's experts at a time."""
    model = make_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=12, moe_intermediate_size=256)
    pool = "rollout.devices_per_node=4", *split("rollout", 2, 2)
    plan = local.plan_of(write_recipe(tmp_path, model), *pool)
    file_bytes = (model / "model.safetensors").stat().st_size
    for peak in ranks.open(plan, "policy").on_all(peak_bytes_in_loading, file_bytes):
        assert 0.25 < peak / file_bytes < 0.55


def two_steps(folder, model):
    rollout = {"true_on_policy": True, "samples_per_prompt": 2, **SHORT}
    rows = [{"question": f"{n}", "answer": str(n)} for n in range(3)]
    return write_recipe(folder, model, rows=rows, train={"steps": 2}, rollout=rollout)


@pytest.mark.parametrize(
    ("stages", "spread", "setting"), [(2, 1, "lora.rank=2"), (1, 4, "train.expert_parallel=2")]
)
def test_a_colocated_replica_stays_exactly_on_policy(stages, spread, setting, ranks, model_of, tmp_path):
    recipe = two_steps(tmp_path, model_of("qwen3_5_moe"))
    result = ranks.run(recipe, *split("rollout", stages, spread), "train.context_parallel=2", setting)
    assert [step["logprob_gap/max"] for step in result.metrics.values()] == [0, 0]
    assert result.metrics[1]["grad_norm"] > 0


@pytest.mark.parametrize("transfer", ["memory", "storage"])
def test_a_replica_in_a_pool_gets_the_weights_of_each_step(transfer, ranks, model_of, tmp_path):
    recipe = two_steps(tmp_path, model_of("gpt_oss"))
    pool = "rollout.devices_per_node=4", *split("rollout", 2, 2), f"rollout.weight_transfer={transfer}"
    folder = local.stage(recipe, *pool)
    with mock.patch.object(local, "LocalPool", lambda *_: ranks.open(Plan.read(folder.plan), "policy")):
        result = local.attempt(folder)
    assert [step["logprob_gap/max"] for step in result.metrics.values()] == [0, 0]
    assert distance(result.tensors(2), local.run(recipe).tensors(2)) == 0


def test_a_lost_rank_of_a_replica_in_a_pool_ends_the_attempt():
    group = mock.AsyncMock(size=2, **{"send.side_effect": [{}, Fault("sampler 1", "lost", "lost_worker")]})
    with pytest.raises(Fault, match="sampler 1"):
        asyncio.run(Pool(group, print, ranks_per_replica=2).call(0, Worker.sample, {}, []))
    group.restart.assert_not_called()


def test_after_an_oom_on_one_rank_no_call_waits_for_the_replicas_other_ranks():
    async def send(rank, call):
        if rank == 0 and call.is_to(Worker.sample):
            raise OutOfMemory("sampling", "out of memory")
        await asyncio.Event().wait()  # the rank is in a collective

    async def scenario():
        pool = Pool(mock.Mock(size=2, send=send), print, 2)
        for call in (Call.of(Worker.sample, {}, []), Call.of(Worker.fingerprint, "policy")):
            with pytest.raises(OutOfMemory):
                async with asyncio.timeout(60):
                    await pool.send(0, call)

    asyncio.run(scenario())


def test_a_split_teacher_scores_what_its_last_rank_was_sent(ranks, model_of, tmp_path):
    """Two train workers' calls reach the ranks of a replica in different orders."""
    teacher = {"path": str(model_of("gpt_oss")), "devices_per_node": 4}
    tables = {"algorithm": {"type": "distill"}, "teacher": [teacher], "reward": None}
    recipe = write_recipe(tmp_path, model_of("qwen3"), train={"micro_batch_tokens": 16}, **tables)
    alone = open_worker(local.plan_of(recipe), "teacher.0", 0, None, {})
    alone.load_models(settings := alone.tune())
    ranks.open(local.plan_of(recipe, *split("teacher.0", 2, 2)), "teacher.0").on_all("load_models", settings)
    first, second = (
        [
            Trajectory(one.key, [Segment("prompt", one.prompt), Segment("model", [7, 8])], "length")
            for one in batch
        ]
        for batch in (requests([9, 12]), requests([3]))
    )

    async def call_both():
        calls = [(rank, batch) for rank in range(3) for batch in (first, second)] + [(3, second), (3, first)]
        return await asyncio.gather(
            *(ranks.call(rank, Teacher.hidden_states, batch, "teacher.0") for rank, batch in calls)
        )

    for found, batch in zip(asyncio.run(call_both())[-2:], (second, first), strict=True):
        assert torch.equal(found, alone.teachers.hidden_states(batch, "teacher.0"))
    assert ranks.on_all("fingerprint", "teacher.0")[-1] == alone.fingerprint("teacher.0")
    arguments = first, "teacher.0", Sampling()
    found = asyncio.run(Replicas(ranks, 4).call(0, Worker.score, *arguments))
    assert np.array_equal(found, alone.score(*arguments))
    assert len(set(ranks.on_all("fingerprint", "teacher.0"))) == 1


@pytest.mark.parametrize(
    ("architecture", "setting", "named"),
    [
        ("qwen3", "rollout.expert_parallel=3", "rollout.pipeline_parallel"),
        ("qwen3_moe", "rollout.expert_parallel=3", 4),
        ("qwen3", "rollout.pipeline_parallel=3", 2),
        ("gpt2", "rollout.pipeline_parallel=3", "fallback"),
        ("qwen3", "rollout.pipeline_parallel=3 lora.rank=2 model.quantization=nf4", "nf4"),
    ],
)
def test_a_model_that_cannot_be_split_so_is_refused(architecture, setting, named, model_of, tmp_path):
    with refused(setting.partition("=")[0], named):
        local.stage(
            write_recipe(tmp_path, model_of(architecture)), "resources.devices_per_node=3", *setting.split()
        )
