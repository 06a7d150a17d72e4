"""vLLM's arguments and routes. It listens on a socket file, since whoever reaches its routes controls it."""

import asyncio
import os
import re
from pathlib import Path
from typing import Any

from rlctl.engine.common.trajectory import DraftCounts, Request
from rlctl.engine.inference.servers import backend
from rlctl.engine.inference.servers.backend import ScoredToken, ServerBackend, ServerCompletion
from rlctl.engine.inference.servers.config import ServerConfig
from rlctl.errors import RlctlError

_CPU_BLOCK_TOKENS = 128


class Vllm(ServerBackend):
    def __init__(self, config: ServerConfig, send: backend.Send) -> None:
        super().__init__(config, send)
        self.address = config.folder / "socket"

    def command(self) -> list[str]:
        config, settings, rollout = self.config, self.config.settings, self.config.rollout
        defaults: dict[str, object] = {
            # vLLM refuses to start with more sequences than its cache has blocks for a hybrid model's states.
            "max_num_seqs": min(config.batch_size, config.fitting_states or config.batch_size),
            "max_logprobs": max(1, config.top_k),
            "disable_uvicorn_access_log": True,
            "served_model_name": "model",
            "language_model_only": True,  # a multimodal model would need a tokenizer
        }
        if any(Path(config.model).glob("consolidated*.safetensors")):
            # vLLM would prefer this copy in Mistral's own format to the files that the trainer reads.
            defaults |= {"config_format": "hf", "load_format": "hf"}
        if config.accelerator == "cpu":
            cache_bytes = (config.cpu_cache_tokens + 2 * _CPU_BLOCK_TOKENS) * config.cache_bytes_per_token
            defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": cache_bytes}
        else:
            defaults["enable_sleep_mode"] = not settings.devices_per_node
        if config.accelerator == "npu":  # weights in the chip's own layout cannot be replaced
            defaults["additional_config"] = {"weight_nz_mode": 0}
        if rollout.always_drafts:
            speculation = {"method": rollout.speculation, "num_speculative_tokens": rollout.draft_tokens}
            draft_model = {"model": config.draft_model} if config.draft_model else {}
            defaults["speculative_config"] = speculation | draft_model
        fixed = {
            "uds": str(self.address),
            "dtype": config.dtype,
            "trust_remote_code": config.trust_remote_code,
            "max_model_len": config.max_sequence_tokens + 1,  # to score a sequence, vLLM adds a token
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
            "enable_prompt_tokens_details": True,
            "tensor_parallel_size": settings.tensor_parallel,
            "enable_expert_parallel": settings.expert_parallel > 1,
            "gpu_memory_utilization": settings.resolved_memory_share,
            "worker_extension_cls": "rlctl_vllm.Extension",
        }
        arguments = backend.flags(defaults, settings.engine_args, fixed, negated=True)
        return ["-m", "vllm.entrypoints.cli.main", "serve", config.model, *arguments]

    def variables(self) -> dict[str, str]:
        for_cpu = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        return (for_cpu if self.config.accelerator == "cpu" else {}) | {
            "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "WARNING"),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_SERVER_DEV_MODE": "1",  # for the routes of weights, sleep and the prefix cache
            "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
        }

    async def sample(self, request: Request) -> ServerCompletion:
        body = self.sampling_parameters(request) | {
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "min_tokens": 0,
            "seed": backend.seed_of(request),
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "return_weight_versions": True,
        }
        response = await self.send("/v1/completions", body)
        choice = response["choices"][0]
        details = response["usage"].get("prompt_tokens_details") or {}
        return ServerCompletion(
            choice["token_ids"],
            choice["logprobs"]["token_logprobs"],
            len(request.prompt) - (details.get("cached_tokens") or 0),
            {span["version"] for span in choice["weight_versions"] or []},
        )

    async def abort_all(self) -> None:
        await self.send("/abort_requests", {})

    async def score(self, tokens: list[int], start: int, top_k: int) -> list[ScoredToken]:
        body = {"prompt": tokens, "max_tokens": 1, "temperature": 0, "prompt_logprobs": top_k}
        positions = (await self.send("/v1/completions", body))["choices"][0]["prompt_logprobs"]
        return [
            ScoredToken(top[str(token)]["logprob"], {int(id): entry["logprob"] for id, entry in top.items()})
            for token, top in zip(tokens[start:], positions[start:], strict=True)
        ]

    async def _collective_rpc(self, method: str, **arguments: str) -> Any:
        return await self.send("/collective_rpc", {"method": method, "kwargs": arguments})

    async def begin_weight_update(self) -> None:
        await self._collective_rpc("rlctl_weights", verb="open")

    async def load_bucket(self, bucket: Path) -> None:
        await self._collective_rpc("rlctl_weights", verb="take", path=str(bucket))

    async def end_weight_update(self, version: str) -> None:
        await self._collective_rpc("rlctl_weights", verb="close")
        await self._reset_prefix_cache(version)

    async def update_weights_from_disk(self, folder: Path, version: str) -> None:
        await self._collective_rpc("reload_weights", weights_path=str(folder))
        await self._reset_prefix_cache(version)

    async def _reset_prefix_cache(self, version: str) -> None:
        """The prefix cache outlives new weights, and cannot be reset until aborted requests have left."""
        for _ in range(300):
            if (await self.send("/reset_prefix_cache", {}))["success"]:
                await self.send("/update_weight_version", {"new_version": version})
                return
            await asyncio.sleep(0.1)
        raise RlctlError("vllm", "it would not reset its prefix cache, which is of the old weights")

    async def sleep(self) -> None:
        await self.send("/sleep?level=1", {})

    async def wake(self, *, weights: bool) -> None:
        await self.send("/wake_up?tags=weights" if weights else "/wake_up", {})

    async def draft_counts(self) -> DraftCounts:
        page = await self.send("/metrics")

        def total(name: str) -> int:
            values = re.findall(rf"^vllm:spec_decode_num_{name}_tokens_total\b.* (\S+)$", page, re.MULTILINE)
            return round(sum(float(value) for value in values))

        return DraftCounts(total("draft"), total("accepted"))
