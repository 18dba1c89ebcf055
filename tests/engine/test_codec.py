"""Messages between ranks keep their types, which equality alone does not show for named tuples."""

import numpy as np
import pytest

from kvbaton.core.handshake import KVEndpoint, TransferKey, WeightsVersion
from kvbaton.core.layout import BlockSpan, TokenRange
from kvbaton.engine.distributed.commands import (
    DEVICE_COMMAND_CODEC,
    ExecuteModelCommand,
    SampleTokensCommand,
    WakeUpCommand,
)
from kvbaton.engine.sampling.metadata import SamplerParams, SamplingMetadata
from kvbaton.scheduler.output import BlockTableUpdate, Chunk, SchedulerOutput
from kvbaton.worker.distributed.messages import (
    RANK_MESSAGE_CODEC,
    AppendSpansCommand,
    StartSendCommand,
)
from support.runner_driver import make_edits, make_mask

SCHEDULER_OUTPUT = SchedulerOutput(
    [1],
    [7],
    [-1],
    chunks=[Chunk(2, 0, [5, 6], 7, None), Chunk(3, 4, [8], 9, 0)],
    block_table_updates=[BlockTableUpdate(0, 2, 1, [4, 5])],
    block_copies=[(1, 2)],
)
METADATA = SamplingMetadata(
    params={1: SamplerParams(0.5, 3, 0.9, 0.0, 2**64 - 1)},
    edits={0: make_edits({3: (-np.inf, 1.5, 0.25)}), 1: make_edits({})},
    masks={0: make_mask([1, 40])},
)
SEND_COMMAND = StartSendCommand(
    WeightsVersion("fingerprint", "float32", 2),
    TransferKey(b"id", b"digest"),
    KVEndpoint("instance", ("host:1", "host:2")),
)


@pytest.mark.parametrize(
    ("codec", "message"),
    [
        (DEVICE_COMMAND_CODEC, ExecuteModelCommand(SCHEDULER_OUTPUT)),
        (DEVICE_COMMAND_CODEC, SampleTokensCommand(METADATA)),
        (DEVICE_COMMAND_CODEC, WakeUpCommand()),
        (RANK_MESSAGE_CODEC, SEND_COMMAND),
        (RANK_MESSAGE_CODEC, AppendSpansCommand([BlockSpan(TokenRange(0, 0, 20), [1, 2])])),
        (RANK_MESSAGE_CODEC, AppendSpansCommand(None)),
    ],
)
def test_round_trip_preserves_values_and_types(codec, message):
    assert repr(codec.decode(codec.encode(message))) == repr(message)
