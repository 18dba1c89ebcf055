"""The output directory, its stored formats and the report."""

import base64
import json
import re
import sys
from dataclasses import fields
from pathlib import Path
from xml.etree import ElementTree

import msgpack
import pytest

from kvbaton.bench.results.output_directory import open_output_directory, read_all_series
from kvbaton.bench.results.records import RequestRecord
from kvbaton.bench.results.report import render_report
from kvbaton.bench.results.schema import Results
from kvbaton.bench.results.tables import print_results
from kvbaton.bench.role_counts import RoleCounts
from kvbaton.core.errors import SettingsError
from support.fake_server import FakeServer
from support.processes import run_command

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")
GOLDEN_RESULTS = GOLDEN_DIRECTORY / "results.json"
LABEL_WITH_MARKUP = '<script>alert("$x^$")</script> [/bold] 日本\x1b[2J'


def test_bench_command_writes_results_records_and_report(tmp_path):
    with FakeServer(faults={1: "http_error"}).serve() as server:
        flags = "--url", server.url, "--requests", 5, "--output", tmp_path
        status, output = run_command("bench", *flags)
    assert status == 0
    assert "5/5" in output
    assert "1 failed with: HTTP 500" in output
    assert "\x1b[2J" not in output
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["requests"], results["failed"]) == (5, 1)
    records_path = tmp_path / results["series"][0]["runs"][0]["records"]
    records = msgpack.unpackb(records_path.read_bytes())["records"]
    assert sorted(bool(record["error"]) for record in records) == [False] * 4 + [True]
    assert "&lt;script&gt;alert(1)" in (tmp_path / "report.html").read_text()


def test_existing_results_are_kept_and_resume_requires_equal_settings(tmp_path):
    def assert_rejected(message, planned_series, **options):
        with (
            pytest.raises(SettingsError, match=message),
            open_output_directory(tmp_path, planned_series, **options),
        ):
            pass

    measured = Results.read(GOLDEN_RESULTS).series
    with open_output_directory(tmp_path, measured) as output_directory:
        output_directory.save_results()
        assert_rejected("another run", measured)
    assert_rejected("earlier results", measured)
    unmeasured = [series.model_copy(update={"runs": [], "goodput": None}) for series in measured]
    with open_output_directory(tmp_path, unmeasured, resume=True) as output_directory:
        assert output_directory.results.series == measured
    unmeasured[0].gpus += 1
    assert_rejected("other settings", unmeasured, resume=True)


def test_sweep_with_the_legacy_aggregated_label_can_be_resumed(tmp_path):
    document, role_counts = json.loads(GOLDEN_RESULTS.read_text()), RoleCounts(0, 2)
    document["series"][0] |= {"label": "fast: 2 unsplit", "server": role_counts._asdict()}
    (tmp_path / "results.json").write_text(json.dumps(document))
    (series,) = Results.read(GOLDEN_RESULTS).series
    planned = series.model_copy(
        update={"label": f"fast: {role_counts}", "server": role_counts._asdict(), "runs": []}
    )
    with open_output_directory(tmp_path, [planned], resume=True) as output_directory:
        (resumed,) = output_directory.results.series
    assert (resumed.title, resumed.runs) == ("fast: 2 aggregated", series.runs)


def test_report_is_self_contained_and_escapes_labels(capsys):
    results = Results(series=read_all_series([GOLDEN_DIRECTORY, GOLDEN_RESULTS]))
    results.series[0].label = LABEL_WITH_MARKUP
    results.series[1].simulated = True
    page = render_report(results)
    assert "<script" not in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 3
    for source in sources:
        chart = ElementTree.fromstring(base64.b64decode(source.split("svg+xml;base64,")[1]))
        text = "".join(chart.itertext())
        assert '<script>alert("$x^$")</script>' in text
        assert "(simulated)" in text
    print_results(results)
    assert LABEL_WITH_MARKUP.replace("\x1b", " ") in capsys.readouterr().out


def test_only_writing_a_report_imports_matplotlib():
    modules = ("cli.main", "bench.deployment_sweep", "bench.planner.search")
    imports = "".join(f"import kvbaton.{module}; " for module in modules)
    code = f"{imports}import sys; print('matplotlib' in sys.modules)"
    assert run_command("-c", code, program=[sys.executable]) == (0, "False\n")


def test_version_1_files_are_readable():
    (series,) = Results.read(GOLDEN_RESULTS).series
    assert (str(series.goodput), [run.share_on_time for run in series.runs]) == ("4", [1, 0.5])
    document = msgpack.unpackb((GOLDEN_DIRECTORY / "records.msgpack").read_bytes())
    assert (document["format"], document["version"]) == ("kvbaton-records", 1)
    assert list(document["records"][0]) == [field.name for field in fields(RequestRecord)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"version": 2},
            "has version 2 of kvbaton-results, but this kvbaton reads up to version 1",
        ),
        ({"format": "other"}, "is not a kvbaton-results file"),
        ({"series": [{}]}, "is invalid: series.0.label"),
    ],
)
def test_file_with_another_version_format_or_schema_is_rejected(tmp_path, overrides, message):
    document = json.loads(GOLDEN_RESULTS.read_text()) | overrides
    (tmp_path / "results.json").write_text(json.dumps(document))
    with pytest.raises(SettingsError, match=message):
        read_all_series([tmp_path])
