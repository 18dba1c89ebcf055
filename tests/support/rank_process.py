"""A reusable non-driver rank. Each line of its standard input makes it join a new group.

The driver ends a group's loop by gathering a weight that does not exist.
"""

import contextlib
import json
import sys
from pathlib import Path

from kvbaton.core.settings.device import DeviceSettings
from kvbaton.engine.distributed.tensor_parallel_group import TensorParallelGroup
from kvbaton.engine.executor import Executor
from kvbaton.engine.rank_loop import run_rank_loop

for line in sys.stdin:
    fields, model_directory, rank, rendezvous_path = json.loads(line)
    settings = DeviceSettings(**fields)
    group = TensorParallelGroup(settings, rank, Path(rendezvous_path), timeout_s=120)
    with contextlib.suppress(KeyError):
        run_rank_loop(Executor(settings, Path(model_directory), group))
