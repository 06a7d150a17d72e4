"""SGLang's arguments and routes. It listens on the loopback address, and needs a key for every request."""

import base64
import json
import pickle
import secrets
import socket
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

_LOADER = "rlctl_weights.load_into_sglang"
_NO_TENSORS = base64.b64encode(pickle.dumps([])).decode()
_RESERVED = 8  # tokens of its context that it keeps from a request


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Sglang(ServerBackend):
    def __init__(self, launch: Launch, send: Send) -> None:
        super().__init__(launch, send)
        self.address = _free_port()
        self._key, self._admin_key = secrets.token_hex(16), secrets.token_hex(16)
        self._link = launch.folder / "bucket"
        self._guessed = self._accepted = 0

    def command(self) -> list[str]:
        launch, settings, rollout = self.launch, self.launch.settings, self.launch.rollout
        (keys := launch.folder / "keys.yaml").write_text(json.dumps({"api-key": self._key}))  # not for `ps`
        margin = _RESERVED + (rollout.speculation != "none") * 2 * (rollout.draft_tokens + 1)
        usual: dict[str, object] = {
            "max_running_requests": launch.batch_size,
            "grammar_backend": "none",
            "log_level": "warning",
            "skip_server_warmup": True,
        }
        if launch.accelerator == "cpu":
            usual |= {
                "device": "cpu",
                "attention_backend": "torch_native",
                "sampling_backend": "pytorch",
                "disable_overlap_schedule": True,
                "max_total_tokens": launch.cache_tokens + 2 * margin,
            }
        elif not settings.devices_per_node:
            usual |= {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
        if rollout.speculation != "none":
            chain = {"speculative_num_steps": rollout.draft_tokens, "speculative_eagle_topk": 1}
            usual |= chain if launch.draft_model else {}
            usual |= {
                "speculative_algorithm": rollout.speculation.upper(),
                "speculative_draft_model_path": launch.draft_model,
                "speculative_num_draft_tokens": rollout.draft_tokens + 1,  # it counts the certain one
            }
        fixed = {
            "model_path": launch.model,
            "host": "127.0.0.1",
            "port": self.address,
            "dtype": launch.dtype,
            "trust_remote_code": launch.trust_remote_code,
            "context_length": launch.longest + margin,
            "skip_tokenizer_init": True,
            "sampling_defaults": "openai",
            "tp_size": settings.tensor_parallel,
            "ep_size": settings.expert_parallel,
            "mem_fraction_static": settings.share,
            "enable_deterministic_inference": rollout.deterministic,
            "custom_weight_loader": [_LOADER],
        }
        arguments = flags(usual, settings.engine_args, fixed, negated=False)
        return ["-m", "sglang.launch_server", "--config", str(keys), *arguments]

    def variables(self) -> dict[str, str]:
        on_a_cpu = {"SGLANG_USE_CPU_ENGINE": "1", "TORCH_COMPILE_DISABLE": "1"}
        return (on_a_cpu if self.launch.accelerator == "cpu" else {}) | {
            "SGLANG_HOST_IP": "127.0.0.1",
            # Its ranks would otherwise meet at a port that is open on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (self.launch.folder / "ranks").as_uri(),
            "SGLANG_ADMIN_API_KEY": self._admin_key,
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # which fails while it sleeps
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
            "RLCTL_BUCKET": str(self._link),
        }

    async def _generate(self, tokens: list[int], parameters: dict[str, Any], **more: int) -> Any:
        body = {"input_ids": tokens, "sampling_params": parameters, "return_logprob": True, **more}
        return (await self.send("/generate", body, self._key))["meta_info"]

    async def sample(self, request: Request) -> Sampled:
        # With ignore_eos it would ignore the stop tokens too. Those of the model are among them.
        own = {"max_new_tokens": request.max_tokens, "min_new_tokens": 0, "ignore_eos": False}
        parameters = self.parameters(request) | own | {"sampling_seed": seed_of(request)}
        found = await self._generate(request.prompt, parameters)
        self._guessed += found.get("spec_num_proposed_drafts") or 0
        self._accepted += found.get("spec_num_correct_drafts") or 0
        return Sampled(
            [token for _, token, *_ in found["output_token_logprobs"]],
            [logprob for logprob, *_ in found["output_token_logprobs"]],
            len(request.prompt) - found["cached_tokens"],
            {found["weight_version"]},
        )

    async def score(self, tokens: list[int], start: int, top_k: int) -> list[Scored]:
        parameters = {"max_new_tokens": 0, "temperature": 1.0}
        found = await self._generate(tokens, parameters, logprob_start_len=start - 1, top_logprobs_num=top_k)
        own = found["input_token_logprobs"][1:]  # the first has no value
        tops = found["input_top_logprobs"][1:] if top_k else [[]] * len(own)
        return [
            Scored(logprob, {id: value for value, id, *_ in top} | {token: logprob})
            for (logprob, token, *_), top in zip(own, tops, strict=True)
        ]

    async def _control(self, route: str, **body: object) -> None:
        answer = await self.send(route, body, self._admin_key)
        if isinstance(answer, dict) and answer.get("success") is False:
            raise RlctlError("sglang", f"{route} failed ({answer.get('message')})")

    async def open(self) -> None:
        await self._control("/begin_weight_update", selector="target")

    async def take(self, bucket: Path) -> None:
        self._link.unlink(missing_ok=True)
        self._link.symlink_to(bucket)
        await self._control(
            "/update_weights_from_tensor",
            serialized_named_tensors=[_NO_TENSORS] * self.launch.settings.tensor_parallel,
            load_format=_LOADER,
            selector="target",
            flush_cache=True,
        )

    async def close(self, label: str) -> None:
        await self._control("/end_weight_update")
        await self._control("/update_weight_version", new_version=label)

    async def reload(self, folder: Path, label: str) -> None:
        body = {"model_path": str(folder), "weight_version": label, "flush_cache": True}
        await self._control("/update_weights_from_disk", **body)

    async def sleep(self) -> None:
        await self._control("/release_memory_occupation", tags=["weights", "kv_cache"])

    async def wake(self, *, weights: bool) -> None:
        await self._control("/resume_memory_occupation", tags=["weights" if weights else "kv_cache"])

    async def guesses(self) -> tuple[int, int]:
        return self._guessed, self._accepted
