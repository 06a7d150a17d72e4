"""SGLang's arguments and routes. It listens on the loopback address, and needs a key for every request."""

import base64
import json
import pickle
import secrets
import socket
from pathlib import Path
from typing import Any

from rlctl.engine.common.trajectory import DraftCounts, Request
from rlctl.engine.inference.servers import backend
from rlctl.engine.inference.servers.backend import ScoredToken, ServerBackend, ServerCompletion
from rlctl.engine.inference.servers.config import ServerConfig
from rlctl.engine.inference.servers.memory import share_of_free_memory
from rlctl.errors import RlctlError

_LOADER = "rlctl_weights.load_into_sglang"
_NO_TENSORS = base64.b64encode(pickle.dumps([])).decode()
_RESERVED_TOKENS = 8  # of its context length, which SGLang lets no request use


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Sglang(ServerBackend):
    def __init__(self, config: ServerConfig, send: backend.Send) -> None:
        super().__init__(config, send)
        self.address = _free_port()
        self._key, self._admin_key = secrets.token_hex(16), secrets.token_hex(16)
        self._link = config.folder / "bucket"
        self._drafted = self._accepted = 0

    def command(self) -> list[str]:
        config, settings, rollout = self.config, self.config.settings, self.config.rollout
        keys = config.folder / "keys.yaml"  # on the command line, `ps` would show the key
        keys.write_text(json.dumps({"api-key": self._key}))
        margin = _RESERVED_TOKENS + (2 * (rollout.draft_tokens + 1) if rollout.always_drafts else 0)
        defaults: dict[str, object] = {
            "max_running_requests": config.batch_size,
            "grammar_backend": "none",
            "log_level": "warning",
            "skip_server_warmup": True,
        }
        if config.accelerator == "cpu":
            defaults |= {
                "device": "cpu",
                "attention_backend": "torch_native",
                "sampling_backend": "pytorch",
                "disable_overlap_schedule": True,
                "max_total_tokens": config.cpu_cache_tokens + 2 * margin,
            }
        elif not settings.devices_per_node:
            defaults |= {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
        if rollout.always_drafts:
            if config.draft_model:
                defaults |= {"speculative_num_steps": rollout.draft_tokens, "speculative_eagle_topk": 1}
            defaults |= {
                "speculative_algorithm": rollout.speculation.upper(),
                "speculative_draft_model_path": config.draft_model,
                "speculative_num_draft_tokens": rollout.draft_tokens + 1,  # with the token that is no draft
            }
        fixed = {
            "model_path": config.model,
            "host": "127.0.0.1",
            "port": self.address,
            "dtype": config.dtype,
            "trust_remote_code": config.trust_remote_code,
            "context_length": config.max_sequence_tokens + margin,
            "skip_tokenizer_init": True,
            "sampling_defaults": "openai",
            "tp_size": settings.tensor_parallel,
            "ep_size": settings.expert_parallel,
            "mem_fraction_static": share_of_free_memory(settings, config.accelerator),
            "enable_deterministic_inference": rollout.deterministic,
            "custom_weight_loader": [_LOADER],
        }
        arguments = backend.flags(defaults, settings.engine_args, fixed, negated=False)
        return ["-m", "sglang.launch_server", "--config", str(keys), *arguments]

    def variables(self) -> dict[str, str]:
        for_cpu = {"SGLANG_USE_CPU_ENGINE": "1", "TORCH_COMPILE_DISABLE": "1"}
        return (for_cpu if self.config.accelerator == "cpu" else {}) | {
            "SGLANG_HOST_IP": "127.0.0.1",
            # Its ranks would otherwise meet at a port that is open on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (self.config.folder / "ranks").as_uri(),
            "SGLANG_ADMIN_API_KEY": self._admin_key,
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # generation fails while the server sleeps
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
            "RLCTL_BUCKET": str(self._link),
        }

    async def _generate(self, tokens: list[int], parameters: dict[str, Any], **more: int) -> Any:
        body = {"input_ids": tokens, "sampling_params": parameters, "return_logprob": True, **more}
        return (await self.send("/generate", body, self._key))["meta_info"]

    async def sample(self, request: Request) -> ServerCompletion:
        # With ignore_eos it would ignore the stop tokens too. The model's EOS tokens are among those.
        limits = {"max_new_tokens": request.max_tokens, "min_new_tokens": 0, "ignore_eos": False}
        parameters = self.sampling_parameters(request) | limits | {"sampling_seed": backend.seed_of(request)}
        meta = await self._generate(request.prompt, parameters)
        self._drafted += meta.get("spec_num_proposed_drafts") or 0
        self._accepted += meta.get("spec_num_correct_drafts") or 0
        return ServerCompletion(
            [token for _, token, *_ in meta["output_token_logprobs"]],
            [logprob for logprob, *_ in meta["output_token_logprobs"]],
            len(request.prompt) - meta.get("cached_tokens", 0),  # absent if it was aborted in the queue
            {meta["weight_version"]},
        )

    async def abort_all(self) -> None:
        await self._control("/abort_request", abort_all=True)

    async def score(self, tokens: list[int], start: int, top_k: int) -> list[ScoredToken]:
        parameters = {"max_new_tokens": 0, "temperature": 1.0}
        meta = await self._generate(tokens, parameters, logprob_start_len=start - 1, top_logprobs_num=top_k)
        scored = meta["input_token_logprobs"][1:]  # the first token has no log-probability
        tops = meta["input_top_logprobs"][1:] if top_k else [[]] * len(scored)
        return [
            ScoredToken(logprob, {id: value for value, id, *_ in top} | {token: logprob})
            for (logprob, token, *_), top in zip(scored, tops, strict=True)
        ]

    async def _control(self, route: str, **body: object) -> None:
        response = await self.send(route, body, self._admin_key)
        if isinstance(response, dict) and response.get("success") is False:
            raise RlctlError("sglang", f"{route} failed ({response.get('message')})")

    async def begin_weight_update(self) -> None:
        await self._control("/begin_weight_update", selector="target")

    async def load_bucket(self, bucket: Path) -> None:
        self._link.unlink(missing_ok=True)
        self._link.symlink_to(bucket)
        await self._control(
            "/update_weights_from_tensor",
            serialized_named_tensors=[_NO_TENSORS] * self.config.settings.tensor_parallel,
            load_format=_LOADER,
            selector="target",
            flush_cache=True,
        )

    async def end_weight_update(self, version: str) -> None:
        await self._control("/end_weight_update")
        await self._control("/update_weight_version", new_version=version)

    async def update_weights_from_disk(self, folder: Path, version: str) -> None:
        body = {"model_path": str(folder), "weight_version": version, "flush_cache": True}
        await self._control("/update_weights_from_disk", **body)

    async def sleep(self) -> None:
        await self._control("/release_memory_occupation", tags=["weights", "kv_cache"])

    async def wake(self, *, weights: bool) -> None:
        await self._control("/resume_memory_occupation", tags=["weights" if weights else "kv_cache"])

    async def draft_counts(self) -> DraftCounts:
        return DraftCounts(self._drafted, self._accepted)
