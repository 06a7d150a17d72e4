"""vLLM's arguments and routes. It listens on a socket file, since whoever reaches its routes controls it."""

import asyncio
import os
import re
from pathlib import Path
from typing import Any

from rlctl.engine.common.trajectory import Request
from rlctl.engine.inference.servers.backend import (
    Launch,
    Sampled,
    Scored,
    Send,
    ServerBackend,
    flags,
    seed_of,
)
from rlctl.errors import RlctlError

_CPU_BLOCK = 128  # tokens


class Vllm(ServerBackend):
    def __init__(self, launch: Launch, send: Send) -> None:
        super().__init__(launch, send)
        self.address = launch.folder / "socket"

    def command(self) -> list[str]:
        launch, settings, rollout = self.launch, self.launch.settings, self.launch.rollout
        usual: dict[str, object] = {
            "max_num_seqs": launch.batch_size,
            "max_logprobs": max(1, launch.top_k),
            "disable_uvicorn_access_log": True,
            "served_model_name": "model",
            "language_model_only": True,  # a model that also sees would need a tokenizer
        }
        if launch.accelerator == "cpu":
            usual |= {
                "enforce_eager": True,
                "kv_cache_memory_bytes": (launch.cache_tokens + 2 * _CPU_BLOCK) * launch.token_bytes,
            }
        else:
            usual["enable_sleep_mode"] = not settings.devices_per_node
        if launch.accelerator == "npu":  # weights in the chip's own layout cannot be replaced
            usual["additional_config"] = {"weight_nz_mode": 0}
        guessing: dict[str, object] = {
            "method": rollout.speculation,
            "num_speculative_tokens": rollout.draft_tokens,
        }
        guessing |= {"model": launch.draft_model} if launch.draft_model else {}
        usual["speculative_config"] = None if rollout.speculation == "none" else guessing
        fixed = {
            "uds": str(self.address),
            "dtype": launch.dtype,
            "trust_remote_code": launch.trust_remote_code,
            "max_model_len": launch.longest + 1,  # to score a sequence, it must write a token after it
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
            "enable_prompt_tokens_details": True,
            "tensor_parallel_size": settings.tensor_parallel,
            "enable_expert_parallel": settings.expert_parallel > 1,
            "gpu_memory_utilization": settings.share,
            "worker_extension_cls": "rlctl_vllm.Extension",
        }
        arguments = flags(usual, settings.engine_args, fixed, negated=True)
        return ["-m", "vllm.entrypoints.cli.main", "serve", launch.model, *arguments]

    def variables(self) -> dict[str, str]:
        on_a_cpu = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        return (on_a_cpu if self.launch.accelerator == "cpu" else {}) | {
            "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "WARNING"),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_SERVER_DEV_MODE": "1",  # for the routes of weights, sleep and the cache
            "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
        }

    async def sample(self, request: Request) -> Sampled:
        body = self.parameters(request) | {
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "min_tokens": 0,
            "seed": seed_of(request),
            "ignore_eos": True,
            "logprobs": 0,
            **dict.fromkeys(
                ("return_token_ids", "return_tokens_as_token_ids", "return_weight_versions"), True
            ),
        }
        answer = await self.send("/v1/completions", body)
        choice, details = answer["choices"][0], answer["usage"].get("prompt_tokens_details") or {}
        return Sampled(
            choice["token_ids"],
            choice["logprobs"]["token_logprobs"],
            len(request.prompt) - (details.get("cached_tokens") or 0),
            {span["version"] for span in choice["weight_versions"]},
        )

    async def score(self, tokens: list[int], start: int, top_k: int) -> list[Scored]:
        body = {"prompt": tokens, "max_tokens": 1, "temperature": 0, "prompt_logprobs": top_k}
        positions = (await self.send("/v1/completions", body))["choices"][0]["prompt_logprobs"]
        return [
            Scored(found[str(token)]["logprob"], {int(id): one["logprob"] for id, one in found.items()})
            for token, found in zip(tokens[start:], positions[start:], strict=True)
        ]

    async def _in_workers(self, method: str, **arguments: str) -> Any:
        return await self.send("/collective_rpc", {"method": method, "kwargs": arguments})

    async def open(self) -> None:
        await self._in_workers("rlctl_weights", verb="open")

    async def take(self, bucket: Path) -> None:
        await self._in_workers("rlctl_weights", verb="take", path=str(bucket))

    async def close(self, label: str) -> None:
        await self._in_workers("rlctl_weights", verb="close")
        await self._begin_anew(label)

    async def reload(self, folder: Path, label: str) -> None:
        await self._in_workers("reload_weights", weights_path=str(folder))
        await self._begin_anew(label)

    async def _begin_anew(self, label: str) -> None:
        """Its cache outlives new weights, and cannot be emptied until a cancelled request has left it."""
        for _ in range(300):
            if (await self.send("/reset_prefix_cache", {}))["success"]:
                await self.send("/update_weight_version", {"new_version": label})
                return
            await asyncio.sleep(0.1)
        raise RlctlError("vllm", "it would not empty its cache of prefixes, which is of the old weights")

    async def sleep(self) -> None:
        await self.send("/sleep?level=1", {})

    async def wake(self, *, weights: bool) -> None:
        await self.send("/wake_up" + "?tags=weights" * weights, {})

    async def guesses(self) -> tuple[int, int]:
        page = await self.send("/metrics")

        def total(name: str) -> int:
            lines = re.findall(rf"^vllm:spec_decode_num_{name}_tokens_total\b.* (\S+)$", page, re.MULTILINE)
            return round(sum(map(float, lines)))

        return total("draft"), total("accepted")
