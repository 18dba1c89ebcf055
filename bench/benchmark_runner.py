"""Runs a workload once or searches for its goodput, and saves each run when it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .goodput import DEFAULT_INITIAL_RATE, MAX_STEP_FACTOR, find_goodput
from .load.endpoint import ServerEndpoint
from .load.load_generator_pool import GeneratorHandle, run_workload
from .load.load_spec import build_load_spec
from .load.settings import ClientSettings
from .results.output_directory import OutputDirectory
from .results.schema import Run, Series
from .results.summary import summarize_run
from .results.tables import format_run_name
from .workload.requests import VirtualUser
from .workload.schedule import RequestSchedule

_MAX_WARMUP_REQUESTS = 1024
_MAX_TITLE_CHARS = 48


@dataclass(frozen=True)
class BenchmarkRunner:
    """`step_factor` is the first change of the rate in a goodput search."""

    output_directory: OutputDirectory
    generators: Sequence[GeneratorHandle]
    client_settings: ClientSettings
    search_goodput: bool
    step_factor: float = MAX_STEP_FACTOR

    def measure_series(
        self, series: Series, schedule: RequestSchedule, get_endpoint: Callable[[], ServerEndpoint]
    ) -> None:
        """Add the missing runs to `series`. `get_endpoint` is called only for those."""

        def run_at_rate(rate: float | None) -> Run:
            saved_run = next((run for run in series.runs if run.rate == rate), None)
            return saved_run or self._measure_run(series, schedule, get_endpoint(), rate)

        if self.search_goodput:
            initial_rate = series.workload.rate or DEFAULT_INITIAL_RATE
            series.goodput = find_goodput(
                run_at_rate, initial_rate, series.goal.precision, self.step_factor
            )
            self.output_directory.save_results()
        else:
            run_at_rate(series.workload.rate)

    def warm_up_server(
        self, schedule: RequestSchedule, endpoint: ServerEndpoint, num_workers: int
    ) -> None:
        """Send unrecorded requests, which open KV connections and fault in memory pages."""
        workload = schedule.workload
        first_turns = [user.requests[0] for user in schedule.build_users(workload.rate)]
        requests = islice(cycle(first_turns), min(2 * num_workers, _MAX_WARMUP_REQUESTS))
        users = [
            VirtualUser(None, [request._replace(max_tokens=2, epoch=index)])
            for index, request in enumerate(requests)
        ]
        spec = build_load_spec(endpoint, workload, 0, users, self.client_settings.request_timeout_s)
        run_workload(self.generators, spec, lambda _: None)

    def _measure_run(
        self,
        series: Series,
        schedule: RequestSchedule,
        endpoint: ServerEndpoint,
        rate: float | None,
    ) -> Run:
        users = schedule.build_users(rate)
        timeout_s = self.client_settings.request_timeout_s
        spec = build_load_spec(endpoint, series.workload, rate, users, timeout_s)
        with Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True),
        ) as progress:
            title = format_run_name(series, rate)[-_MAX_TITLE_CHARS:]
            task = progress.add_task(title, total=sum(len(user.requests) for user in users))
            records, utilization = run_workload(
                self.generators, spec, lambda count: progress.update(task, completed=count)
            )
        run = summarize_run(records, utilization, series, rate)
        self.output_directory.add_run(series, run, records)
        return run
