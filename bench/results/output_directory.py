"""The directory that receives results.json, the raw records and the report."""

import fcntl
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgpack

from ...core.errors import SettingsError
from .records import RequestRecord
from .schema import Results, Run, Series
from .versioned_file import write_atomically

RESULTS_FILE = "results.json"
_REPORT_FILE = "report.html"
_RECORDS_DIRECTORY = "records"
_RECORDS_HEADER = {"format": "kvbaton-records", "version": 1}


class OutputDirectory:
    def __init__(self, path: Path, results: Results) -> None:
        self.path, self.results = path, results

    def add_run(self, series: Series, run: Run, records: Sequence[RequestRecord]) -> None:
        """Append `run` to `series`, which must be in `self.results`, and save both files."""
        run_number = 1 + sum(len(each.runs) for each in self.results.series)
        run.records = f"{_RECORDS_DIRECTORY}/{run_number:04}.msgpack"
        document = _RECORDS_HEADER | {"records": records}
        write_atomically(self.path / run.records, msgpack.packb(document, default=vars))
        series.runs.append(run)
        self.save_results()

    def save_results(self) -> None:
        self.results.write(self.path / RESULTS_FILE)

    def write_report(self) -> Path:
        from .report import render_report  # Imports matplotlib, which is slow to load.

        write_atomically(self.path / _REPORT_FILE, render_report(self.results).encode())
        return self.path / _REPORT_FILE


@contextmanager
def open_output_directory(
    path: Path | None, planned_series: list[Series], *, resume: bool = False
) -> Iterator[OutputDirectory]:
    """Create and lock `path`, by default bench-DATE-TIME. Existing results are never overwritten.

    With `resume`, existing results are continued if their settings equal `planned_series`'s.
    """
    path = (path or Path(time.strftime("bench-%Y%m%d-%H%M%S"))).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        directory_fd = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise SettingsError(f"cannot use {path} as a directory: {error.strerror}") from None
    try:
        _lock_directory(directory_fd, path)
        yield OutputDirectory(path, _load_initial_results(path, planned_series, resume))
    finally:
        os.close(directory_fd)


def read_all_series(paths: Sequence[Path]) -> list[Series]:
    """Each of `paths` is an output directory or a results file. Record paths become absolute."""
    all_series = []
    for path in paths:
        results_path = path / RESULTS_FILE if path.is_dir() else path
        for series in Results.read(results_path).series:
            for run in series.runs:
                run.records = run.records and str(results_path.absolute().parent / run.records)
            all_series.append(series)
    return all_series


def _lock_directory(directory_fd: int, path: Path) -> None:
    try:
        fcntl.flock(directory_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SettingsError(f"another run is writing to {path}; choose another --output") from None


def _load_initial_results(path: Path, planned_series: list[Series], resume: bool) -> Results:
    if resume and (path / RESULTS_FILE).exists():
        existing = Results.read(path / RESULTS_FILE)
        if _dump_settings(existing.series) != _dump_settings(planned_series):
            raise SettingsError(
                f"{path} contains results with other settings; repeat the original command to "
                "resume them, or choose another --output"
            )
        return existing
    if any((path / name).exists() for name in (RESULTS_FILE, _REPORT_FILE, _RECORDS_DIRECTORY)):
        raise SettingsError(f"{path} contains earlier results; choose another --output")
    return Results(series=planned_series)


def _dump_settings(all_series: list[Series]) -> list[dict[str, object]]:
    return [series.model_dump(mode="json", exclude={"runs", "goodput"}) for series in all_series]
