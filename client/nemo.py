"""An adapter with the methods of NeMo-RL's GenerationInterface. It does not import NeMo-RL."""

from collections.abc import Mapping
from typing import Any, NoReturn

from ..core.errors import InvalidRequestError, KvbatonError
from ..core.sampling import SamplingConfig
from ..proto.weights_codec import SuspendPolicy, TorchTensor
from .rollouts import Rollout, Rollouts
from .weights import WeightSource


class NemoGeneration:
    """`config` is NeMo-RL's `policy.generation`, after its `configure_generation_config`.

    List this class before GenerationInterface in a subclass to get the optional hooks' defaults.
    """

    def __init__(self, config: Mapping[str, Any], rollouts: Rollouts) -> None:
        self.cfg = config
        self._rollouts = rollouts
        self._suspend_policy: SuspendPolicy = "finish"

    def generate(self, data: Any, greedy: bool = False) -> Any:
        """Takes and returns right-padded tensors, in a mapping of the type of `data`."""
        input_ids, lengths = data["input_ids"], data["input_lengths"].tolist()
        if len(lengths) != len(input_ids) or max(lengths, default=0) > input_ids.shape[1]:
            raise InvalidRequestError(
                "input_lengths", f"do not match input_ids of {list(input_ids.shape)}"
            )
        prompts = [row[:length] for row, length in zip(input_ids.tolist(), lengths, strict=True)]
        stop_strings = data.get("stop_strings") or [None] * len(prompts)
        sampling = [self._build_sampling_config(greedy, stops or ()) for stops in stop_strings]
        rollouts = [group[0] for group in self._rollouts.generate(prompts, sampling)]
        return type(data)(self._build_padded_output(input_ids, prompts, rollouts))

    def prepare_for_generation(self, *_: Any, tags: list[str] | None = None, **__: Any) -> bool:
        """With only the "weights" tag, a colocated cluster reloads only the weights for a refit."""
        if not tags or "kv_cache" in tags:
            self._rollouts.wake()
        elif self.blocks_training():
            self._rollouts.sleep(weights=False)
        return True

    def finish_generation(self, *_: Any, release_gpu: bool = True, **__: Any) -> bool:
        if release_gpu and self.blocks_training():
            self._rollouts.sleep(weights=True)
        return True

    def blocks_training(self) -> bool:
        return bool(self.cfg.get("colocated", {}).get("enabled"))

    def update_weights(self, source: WeightSource, **options: Any) -> bool:
        """Refit from `source`. NeMo-RL's own transports use pickle or its NCCL group."""
        self._rollouts.update_weights(source, **{"running": self._suspend_policy, **options})
        return True

    def prepare_refit_info(self, state_dict_info: Mapping[str, Any] | None) -> None:
        """No-op: a weight update includes the metadata of its tensors."""

    def pause_generation_for_refit(self, **_: Any) -> bool:
        """Make later updates recompute running requests instead of waiting for them."""
        self._suspend_policy = "recompute"
        return True

    def resume_generation_after_refit(self, **_: Any) -> bool:
        self._suspend_policy = "finish"
        return True

    def invalidate_kv_cache(self) -> bool:
        """No-op: every weight update invalidates the KV cache."""
        return True

    def shutdown(self) -> bool:
        """Disconnect. The cluster keeps running."""
        self._rollouts.close()
        return True

    def init_collective(self, *_: Any, **__: Any) -> NoReturn:
        raise KvbatonError(
            "kvbaton does not support NeMo-RL's ZeroMQ or NCCL refit; "
            "call update_weights(tensors) from a policy worker instead"
        )

    update_weights_via_ipc_zmq = update_weights_from_collective = init_collective

    def _build_sampling_config(self, greedy: bool, prompt_stops: Any) -> SamplingConfig:
        config = self.cfg
        mode = (config.get("mcore_generation_config") or {}).get("logprobs_mode")
        return SamplingConfig.parse(
            {
                "max_tokens": config["max_new_tokens"],
                "temperature": 0 if greedy else config["temperature"],
                "top_p": config.get("top_p"),
                "top_k": max(0, config.get("top_k") or 0),
                "stop_token_ids": config.get("stop_token_ids"),
                "stop": [*(config.get("stop_strings") or ()), *prompt_stops],
                "bad_words": config.get("bad_words"),
                "ignore_eos": config.get("ignore_eos"),
                "logprobs_mode": mode and mode.removesuffix("_logprobs"),
            }
        )

    def _build_padded_output(
        self, input_ids: TorchTensor, prompts: list[list[int]], rollouts: list[Rollout]
    ) -> dict[str, TorchTensor]:
        lengths = [len(rollout.token_ids) for rollout in rollouts]
        total_lengths = [
            len(prompt) + length for prompt, length in zip(prompts, lengths, strict=True)
        ]
        shape = (len(prompts), input_ids.shape[1] + max(lengths, default=0))
        output_ids = input_ids.new_full(shape, self.cfg["_pad_token_id"])
        logprobs = input_ids.new_zeros(shape).float()
        for row, (prompt, rollout) in enumerate(zip(prompts, rollouts, strict=True)):
            output_ids[row, : total_lengths[row]] = input_ids.new_tensor(prompt + rollout.token_ids)
            logprobs[row, len(prompt) : total_lengths[row]] = logprobs.new_tensor(rollout.logprobs)
        is_truncated = [rollout.finish_reason == "length" for rollout in rollouts]
        return {
            "output_ids": output_ids,
            "logprobs": logprobs,
            "generation_lengths": input_ids.new_tensor(lengths),
            "unpadded_sequence_lengths": input_ids.new_tensor(total_lengths),
            "truncated": input_ids.new_tensor(is_truncated).bool(),
        }
