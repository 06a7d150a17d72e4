"""The policy of a train worker, with the models that go with it: reference, EMA copies and critic."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import Floats, Trajectory
from rlctl.engine.kernels.matmul import MatmulSize
from rlctl.engine.kernels.matmul_cache import MatmulCache
from rlctl.engine.models import memory_estimate
from rlctl.engine.models.language_model import Critic, LanguageModel
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.parallel.meshes import build_meshes
from rlctl.engine.profiling.phases import phase
from rlctl.engine.trainer.trainer import Trainer
from rlctl.engine.trainer.weights import ShardedWeights, UnshardedWeights, Weights
from rlctl.engine.workers.interface import LoadReport
from rlctl.engine.workers.parts.loader import M, ModelLoader
from rlctl.engine.workers.parts.policy import Policy

_MIN_CACHED_WEIGHTS = 2**18  # a smaller matmul takes little longer than the look-up


def _is_worth_caching(size: MatmulSize) -> bool:
    """The cache compares inputs as 64-bit words, which hold up to four values."""
    inputs, outputs, _ = size
    return inputs * outputs >= _MIN_CACHED_WEIGHTS and inputs % 4 == 0


class TrainedPolicy(Policy):
    def __init__(self, loader: ModelLoader) -> None:
        self._loader, self._recipe = loader, loader.recipe
        self.trainers: dict[str, Trainer] = {}
        """A trainer for the policy, and one for the critic if there is a critic."""
        self._checkpoints_activations = False

    def load(self, settings: MemorySettings) -> LoadReport:
        loader, recipe, models = self._loader, self._recipe, self._loader.models.loaded
        self._placement = loader.placement
        if memory_estimate.is_sharded(recipe):
            meshes = build_meshes(recipe, loader.device.torch.type, hybrid=settings.hybrid_sharding)
            self._placement = replace(loader.placement, meshes=meshes)
        policy = loader.meta_model(LanguageModel, recipe.lora)
        self._weights = self._add_trainer("policy", policy, settings)
        trainer = self.trainers["policy"]
        self._tiled = loader.probe(policy, samples=recipe.generates and not recipe.rollout.is_server)
        self._apply_probes(policy)
        if recipe.is_colocated:
            sampled = self._weights.for_sampler(loader.sampler_model)
            models["policy"] = self._apply_probes(sampled)
            if sampled is policy and not loader.why_inexact:
                self._cache_matmuls(policy)
        if memory_estimate.holds_reference(recipe):
            self._load_reference()
        copies = memory_estimate.weight_copies(recipe)
        if "average" in copies:
            models["average"] = loader.placement.frozen(self._apply_probes(loader.meta_model(LanguageModel)))
            loader.load_starting_weights(models["average"])
        for name in copies:
            follower = models.get(name, trainer.models.get(name))
            trainer.keep_copy(name, follower, on_host=memory_estimate.has_warmup_reference(recipe))
        if loader.starting_adapter:  # the models that have no adapter were loaded without it
            trainer.publish()
        if recipe.algorithm.models.critic:
            critic = self._apply_probes(loader.meta_model(Critic, recipe.lora))
            critic.add_value_head()
            self._add_trainer("critic", critic, settings)
        return self._report(settings)

    def _add_trainer(self, name: str, model: LanguageModel, settings: MemorySettings) -> Weights:
        loader, train = self._loader, self._recipe.train
        if "activations" in train.offload:
            model.drop_logits()
        layout = ShardedWeights if self._placement.meshes else UnshardedWeights
        weights = layout(model, self._placement, loader.load_starting_weights)
        self.trainers[name] = Trainer(weights, loader.device, train, settings.micro_batch_tokens)
        return weights

    def _apply_probes(self, model: M) -> M:
        """Give a model of the policy's architecture the settings that the probes found for the policy."""
        model.separable_head = self._weights.trained.separable_head
        for projection in model.projections:
            if projection.size in self._tiled:
                projection.tiled_in_sampling = True
                projection.tiled_in_training = self._recipe.rollout.true_on_policy is True
        return model

    def _cache_matmuls(self, policy: LanguageModel) -> None:
        """Let the trainer reuse the sampler's matmuls, if a whole step's fit into a CPU's spare memory.

        With LoRA, the weights also change when the adapter is merged or turned off, so nothing is cached.
        """
        loader = self._loader
        if loader.device.accelerator != "cpu" or policy.adapter or self._tiled:
            return
        cached = [projection for projection in policy.projections if _is_worth_caching(projection.size)]
        sizes = [projection.size[:2] for projection in cached]
        if capacity := memory_estimate.matmul_cache_rows(loader.plan, sizes, loader.device.total_memory()):
            for projection, (inputs, outputs) in zip(cached, sizes, strict=True):
                projection.cache = MatmulCache(capacity, inputs, outputs, loader.dtype)

    @phase("loading")
    def _load_reference(self) -> None:
        reference = self._weights.frozen(self._loader.meta_model(LanguageModel))
        self._loader.load_starting_weights(reference)
        self.trainers["policy"].add_model("reference", self._apply_probes(reference))

    def _report(self, settings: MemorySettings) -> LoadReport:
        loader, recipe, why_inexact = self._loader, self._recipe, self._loader.why_inexact
        checkpointing = "on" if settings.gradient_checkpointing else "off"
        lines = [
            loader.describe_kernels(),
            f"{recipe.resources.ranks} x {loader.device.name()}, {recipe.model.dtype}; micro-batches of "
            f"{settings.micro_batch_tokens} tokens; gradient checkpointing {checkpointing}",
        ]
        if self._placement.meshes and recipe.resources.ranks > 1:
            lines.append(self._placement.meshes.describe())
        if recipe.lora.rank:
            trained = loader.plan.model.shape.adapter
            lines.append(f"LoRA of rank {recipe.lora.rank}: {trained:,} parameters are trained")
        if recipe.model.is_quantized:
            count = sum(weight.shape.numel() for weight in loader.quantised_weights.values())
            lines.append(f"{count:,} frozen parameters are held in {recipe.model.quantization}")
        if recipe.train.offload:
            lines.append(f"kept in host memory: {', '.join(recipe.train.offload)}")
        if self._tiled:
            lines.append("matmuls here depend on the batch size, so slower fixed tiles are used")
            if recipe.rollout.true_on_policy is not True and not why_inexact:
                why_inexact = "training would need them too; rollout.true_on_policy = true does that"
        if recipe.algorithm.is_on_policy:
            lines.append(f"not exactly on-policy: {why_inexact}" if why_inexact else "exactly on-policy")
        if not self._weights.trained.separable_head:
            lines.append("the lm_head cannot run separately, so a micro-batch's logits are not chunked")
        return LoadReport(lines, exact=not why_inexact)

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        return self._weights.sampler_parameters(self._weights.masters, everything=True)

    def configure(self, settings: MemorySettings) -> None:
        for trainer in self.trainers.values():
            trainer.token_budget = settings.micro_batch_tokens
            if settings.gradient_checkpointing and not self._checkpoints_activations:
                trainer.models["policy"].enable_gradient_checkpointing()
        self._checkpoints_activations |= settings.gradient_checkpointing

    def set_sampling(self, sampling: bool) -> None:
        self._weights.sampling(sampling)

    def score(self, trajectories: Sequence[Trajectory], model: str, sampling: Sampling) -> list[Floats]:
        """Run the policy, the critic or the reference. With LoRA, the policy can stand in for the
        reference, with its adapter as it was at the start."""
        if model in self.trainers:
            return self.trainers[model].score("policy", trajectories, sampling)
        trainer, adapter = self.trainers["policy"], self._weights.trained.adapter
        if model not in trainer.models:
            if adapter and not memory_estimate.has_warmup_reference(self._recipe):
                start = self._loader.starting_adapter
                with trainer.using_adapter(start.folder) if start else adapter.off():
                    return trainer.score("policy", trajectories, sampling)
            self._load_reference()  # a live edit has turned the KL term on
        return trainer.score(model, trajectories, sampling)
