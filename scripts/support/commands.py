"""Runs `kvbaton` commands as subprocesses."""

import subprocess
import sys
import tempfile
from pathlib import Path

from kvbaton.bench.results.output_directory import RESULTS_FILE
from kvbaton.bench.results.schema import Results, Run

from .logged_processes import KVBATON


def run_kvbaton(*arguments: object) -> str:
    """Return the command's stdout. If it fails, exit with its stderr."""
    command = [*KVBATON, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def run_bench(url: str, *flags: str) -> Run:
    """Run `kvbaton bench` against `url`, and exit if any request fails."""
    with tempfile.TemporaryDirectory() as output_directory:
        run_kvbaton("bench", f"--url={url}", f"--output={output_directory}", *flags)
        run = Results.read(Path(output_directory, RESULTS_FILE)).series[0].runs[0]
    if run.failed:
        sys.exit(f"error: {run.failed} requests failed: {run.errors}")
    return run
