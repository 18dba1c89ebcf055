"""The sampler's inputs for one step."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class SamplerParams(NamedTuple):
    """Temperature 0 is greedy. `seed` is derived from the request's seed and the choice index."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int


class SparseLogitEdits(NamedTuple):
    """Changes to one sequence's logits, at distinct `token_ids`, applied in field order.

    `bias` is added, and is -inf for a banned token. Then a positive logit is divided by
    `repetition_penalty` and a negative one is multiplied by it. Last, `offsets` is added.
    """

    token_ids: NDArray[np.int32]
    bias: NDArray[np.float32]
    repetition_penalty: NDArray[np.float32]
    offsets: NDArray[np.float32]


class LogprobsRequest(NamedTuple):
    """Raw logprobs are the model's; processed ones are those of the sampled distribution."""

    num_top_logprobs: int
    is_raw: bool


@dataclass
class SamplingMetadata:
    """`params` is keyed by sequence slot and persists across steps; the rest, by batch index.

    A mask has a set bit for each allowed token, in llguidance's layout. For a batch index in
    `num_beam_candidates`, log-softmax precedes the edits and the mask, as in transformers.
    """

    params: dict[int, SamplerParams] = field(default_factory=dict)
    edits: dict[int, SparseLogitEdits] = field(default_factory=dict)
    masks: dict[int, NDArray[np.int32]] = field(default_factory=dict)
    logprobs: dict[int, LogprobsRequest] = field(default_factory=dict)
    num_beam_candidates: dict[int, int] = field(default_factory=dict)
