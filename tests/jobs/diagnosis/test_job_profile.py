"""`--profile` prints one table for the job, and writes a trace with a track for each rank."""

import json
import re

import pytest
from support.launch import program, run_program
from support.reports import reports_in

SOURCE = program("profiled").read_text().splitlines()


def profiled(*options, ending=()):
    return run_program("profiled", 2, *ending, runner=("-m", "osc_rdma", *options))


def place(comment):
    return f"profiled.py:{next(number for number, line in enumerate(SOURCE, 1) if line.endswith(f'# {comment}'))}"


def row(report, name):
    calls, size, seconds = re.search(rf"([\d,]+) +([\d,]+) +([\d.]+) s  \S*{re.escape(name)}$", report, re.M).groups()
    return int(calls.replace(",", "")), int(size.replace(",", "")), float(seconds)


@pytest.mark.parametrize(("options", "ending"), [((), ()), (("--check",), ("finalize",))], ids=["plain", "checked"])
def test_the_table_has_calls_bytes_and_time_by_line_and_by_peer(options, ending):
    outcome = profiled("--profile", *options, ending=ending)
    (report,) = reports_in(outcome.output, "profile of 2 ranks")
    assert outcome.status == 0
    assert row(report, f"{place('put')} Win.Put")[:2] == (200, 3200)
    assert row(report, f"{place('flush')} Win.Flush")[:2] == (200, 0)
    assert row(report, f"{place('slice')} GlobalArray[] =")[:2] == (1, 240)
    assert row(report, f"{place('direct')} Context.get")[:2] == (1, 50)
    assert row(report, f"{place('free')} Win.Free")[::2] > (2, 0.1)
    assert row(report, "rank 1")[:2] == (204, 3200 + 160 + 50 + 800)
    assert row(report, "rank 0")[:2] == (3, 80 + 800)
    assert f"{place('numpy')} GlobalArray" in report
    shared = rf"{place('share')}: 8,000 bytes once a host, and 10\d,\d+ on each rank: 10\d,\d+ in str, \d+ in list"
    assert re.search(shared, report)
    assert f"{place('flush')}: a flush after every put" in report
    assert options or f"{place('put')}: this reaches ordinary memory" in report
    assert report.count("hint:") == 2 - len(options)


def test_hints_point_loops_of_small_updates_to_batches():
    (report,) = reports_in(profiled("--profile", ending=["loops"]).output, "profile of 2 ranks")
    hints = dict(re.findall(r"hint: \S*(profiled.py:\d+): (.*)", report))
    assert "`batch()`" in hints[place("lone")] and "`update` or `accumulate`" in hints[place("key")]
    assert place("batched") not in hints
    assert not re.search(r"\d s  (?!\S*profiled.py|rank|\d+ more)", report)


def test_the_trace_has_each_ranks_calls(tmp_path):
    assert profiled(f"--profile={tmp_path / 'trace.json'}").status == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    puts = [event for event in events if event["name"] == "Win.Put"]
    assert [(put["pid"], put["args"]["bytes"]) for put in puts] == [(tracks["rank 0"], 16)] * 200
    assert puts[0]["args"]["line"].endswith(place("put"))
    first, second = [event for event in events if event["name"] == "Win.Free"]
    assert (first["pid"], second["pid"]) == (tracks["rank 0"], tracks["rank 1"])
    assert 0 <= first["ts"] < second["ts"] < first["ts"] + first["dur"]


def test_a_trace_that_cannot_be_written_fails_the_job_after_the_table(tmp_path):
    outcome = profiled(f"--profile={tmp_path / 'missing' / 'trace.json'}")
    assert outcome.status and outcome.reports("profile of") and outcome.reports("cannot write the trace")


def test_a_rank_that_fails_ends_the_job_as_usual():
    outcome = profiled("--profile", ending=["fail"])
    assert outcome.status and outcome.reports("RuntimeError: as asked")
