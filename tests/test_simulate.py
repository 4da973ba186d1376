import json

import pytest
from typer.testing import CliRunner

from tuneyard.cli import app
from tuneyard.sim import traces
from tuneyard.sim.traces import Job
from tuneyard.tune import TuneError

TRACE = """timestamp,duration,num_gpus,cluster
2024-01-01 00:00:00,36000,1,a
2024-01-01 00:00:00,36000,1,a
2024-01-01 02:10:00,3600,1,b
"""
POOL = "gpus = 2\n[teams.a]\nusers = []\nquota.gpu = 1\n[teams.b]\nusers = []\nquota.gpu = 1\n"


def read(tmp_path, text, encoding="utf-8", **named):
    (tmp_path / "trace").write_text(text, encoding)
    return traces.read(tmp_path / "trace", named)


def test_each_policy_loses_what_it_should_on_a_trace_worked_by_hand(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace").write_text(TRACE)
    (tmp_path / "pool").write_text('socket = "/s"\n' + POOL)
    output = CliRunner().invoke(app, ["simulate", "trace", "--pool=pool", "--json"]).output
    found = [
        (r["evictions"], round(r["gpu_hours_lost"] * 3600), r["longest_owner_wait_s"])
        for r in json.loads(output)
    ]
    # After 7,800 s come 30 s of grace, and 60 s to restart. The last checkpoint was at 7,200 s.
    assert found == [(0, 0, 0), (1, 7890, 30), (1, 690, 30), (1, 20, 10)]


def test_sacct_exports_are_read(tmp_path):
    text = """JobID|Account|Submit|Start|Elapsed|AllocTRES|
7|lab|1970-01-01T00:01:00|1970-01-01T00:02:00|1-00:00:05|cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=4G|
7.batch|lab|1970-01-01T00:02:00|1970-01-01T00:02:00|1-00:00:05|cpu=8,gres/gpu=2|
8|lab|1970-01-01T00:03:00|Unknown|00:00:00||
9_1|lab|1970-01-01T00:04:00|1970-01-01T00:04:00|05:00|cpu=1,gres/gpumem=3|
"""
    assert read(tmp_path, text) == ([Job(60, 86405, 2000, "lab")], 2)


def test_a_spreadsheets_export_with_other_columns_is_read(tmp_path):
    text = "Jobs of May\r\n\r\nWhen; Took; Cards; Group\r\n10;1,5;0,25;é\r\n;;;\r\n"
    jobs, _ = read(
        tmp_path, text, "utf-16", submit="when", duration="Took", gpus="Cards", team="Group"
    )
    assert jobs == [Job(10, 1.5, 250, "é")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cluster", "who", "no column for team.*--column team=NAME"),
        ("2024-01-01 02", "01/02/2024 02", "line 4: timestamp.*--date-format"),
        (TRACE[36:], "45304.375,60,1,a", "could be seconds, or a spreadsheet's days"),
        (TRACE[36:], "45304,60,1,a\n45305.5,60,1,a", "could be seconds, or a spreadsheet's days"),
        (TRACE[36:], "45304,60,1,a\n45305,60,1,a", "could be seconds, or a spreadsheet's days"),
        (TRACE, "submit;duration;gpus;team\n1.000;60;1;a", "line 2: submit.*thousands separators"),
        (TRACE, "\n", "is empty. It needs a header"),
        ("2024-01-01 02:10:00", "n/a", "line 4: timestamp has no value. Fill it in"),
        (",3600,", ",lots,", "line 4: duration"),
        ("3600,1", "3600,1.5", "line 4: a job cannot run"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(TuneError, match=message):
        read(tmp_path, TRACE.replace(old, new))
