"""GRPO on a CPU: trains the served model to generate digits. Start `kvbaton serve` first."""

import argparse
import time
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvbaton import Client, Rollouts, SamplingConfig
from kvbaton.client.admin import DEFAULT_ROUTER
from kvbaton.client.common import DEFAULT_TARGET
from kvbaton.client.rollouts import Rollout

PROMPTS = ("The answer is", "It happened in")
GROUP_SIZE = 16
MAX_TOKENS = 6
CLIP_EPSILON = 0.2


def compute_reward(rollout: Rollout) -> float:
    """Each digit is a separate token, so the maximum reward is 1."""
    return sum(map(str.isdigit, rollout.text)) / MAX_TOKENS


def compute_group_loss(model: torch.nn.Module, prompt: list[int], group: list[Rollout]) -> Tensor:
    """The clipped surrogate loss. An advantage is a reward normalized within `group`."""
    rewards = torch.tensor([compute_reward(rollout) for rollout in group])
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
    token_ids = pad_sequence([torch.tensor(each.token_ids) for each in group], batch_first=True)
    old_logprobs = pad_sequence([torch.tensor(each.logprobs) for each in group], batch_first=True)
    lengths = torch.tensor([len(rollout.token_ids) for rollout in group])
    mask = torch.arange(token_ids.shape[1]) < lengths[:, None]
    input_ids = torch.cat([torch.tensor([prompt] * len(group)), token_ids[:, :-1]], dim=1)
    logits = model(input_ids, logits_to_keep=token_ids.shape[1]).logits
    logprobs = logits.log_softmax(-1).gather(-1, token_ids[..., None])[..., 0]
    ratios = (logprobs - old_logprobs).exp()
    clipped_ratios = ratios.clamp(1 - CLIP_EPSILON, 1 + CLIP_EPSILON)
    return -torch.minimum(ratios * advantages, clipped_ratios * advantages)[mask].mean()


def train_policy(model_name: str, rollouts: Rollouts, num_steps: int, learning_rate: float) -> None:
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    prompts = AutoTokenizer.from_pretrained(model_name)(list(PROMPTS)).input_ids
    optimizer = torch.optim.Adam(model.parameters(), lr=learning_rate, fused=True)
    for step in range(num_steps):
        start_time = time.monotonic()
        version = rollouts.update_weights(model.named_parameters())
        sampling = SamplingConfig(
            max_tokens=MAX_TOKENS, num_return_sequences=GROUP_SIZE, seed=step * len(prompts)
        )
        groups = rollouts.generate(prompts, sampling)
        for prompt, group in zip(prompts, groups, strict=True):
            compute_group_loss(model, prompt, group).backward()
        optimizer.step()
        optimizer.zero_grad()
        reward = fmean(compute_reward(rollout) for group in groups for rollout in group)
        elapsed_s = time.monotonic() - start_time
        print(
            f"version {version:3}  reward {reward:.2f}  {elapsed_s:4.1f} s  {groups[0][0].text!r}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=DEFAULT_TARGET, help="the router's gRPC port")
    parser.add_argument("--router", default=DEFAULT_ROUTER, help="the router's control port")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args()
    with Client(args.target) as client:
        model_name = client.model_info().model
    with Rollouts(args.target, args.router) as rollouts:
        train_policy(model_name, rollouts, args.steps, args.learning_rate)


if __name__ == "__main__":
    main()
