"""Reading traces as they are published, and as people save them."""

import gzip
import json
from datetime import UTC, datetime, timedelta, timezone

import pytest

from headway.errors import SetupError
from headway.tools.traces.reader import read_trace
from headway.tools.traces.times import Clock

START = datetime(2026, 3, 13, 23, 59, 58, tzinfo=UTC)
SECONDS, SIZES = [0, 1, 5], [1200, 7, 30]


def read(folder, content, name="trace.csv", mapped=None, **clock):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(folder / name, mapped or {}, Clock(**clock))


def table(spell=datetime.isoformat, head="time,tokens", row="{},{}", order=(0, 1, 2)):
    times = [spell(START + timedelta(seconds=each)) for each in SECONDS]
    return "\n".join([head, *(row.format(times[at], SIZES[at]) for at in order)]) + "\n"


def dated(layout):
    return table(lambda moment: moment.strftime(layout), row='"{}",{}')


VARIANTS = {
    "ISO": table(),
    "zones": table(lambda m: m.astimezone(timezone(timedelta(hours=m.second % 5))).isoformat()),
    "epoch s": table(datetime.timestamp),
    "epoch ms": table(lambda moment: int(1000 * moment.timestamp())),
    "epoch ns": table(lambda moment: int(moment.timestamp()) * 10**9),
    "grouped epoch": table(lambda moment: f'"{moment.timestamp():,.0f}"'),
    "named unit": table(lambda m: (m - START).seconds * 1000, "Arrival (ms),Prompt Tokens"),
    "decimal comma": table(lambda m: f"{(m - START).seconds},5", "Time;Tokens", "{};{}"),
    "American": dated("%m/%d/%Y %I:%M:%S %p"),
    "German": dated("%d.%m.%Y %H:%M:%S"),
    "words": dated("%a, %d %b %Y %H:%M:%S GMT"),
    "web server": dated("[%d/%b/%Y:%H:%M:%S +0000]"),
    "day apart": table(lambda m: m.strftime("%Y-%m-%d,%H:%M:%S"), "date,time,tokens"),
    "no day": dated("%H:%M:%S"),
    "a duration beside it": table(head="request_time,created_at,tokens", row="0.2,{},{}"),
    "thousands": table(row='{},"{:,}"'),
    "unsorted": table(order=(2, 0, 1)),
    "title and UTF-16": f"Export, March\r\n\r\n{table()}".encode("utf-16"),
    "characters": table(head="time,chars", row="{},{}")
    .replace(",1200", ",4800")
    .replace(",7\n", ",28\n")
    .replace(",30\n", ",120\n"),
    "nested JSON": table(head="", row='{{"created": "{}", "usage": {{"prompt_tokens": {}}}}}'),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_gives_the_same_trace(tmp_path, variant):
    trace = read(tmp_path, VARIANTS[variant])
    assert [round(request.at_ms) for request in trace.requests] == [0, 1000, 5000]
    assert [request.lengths for request in trace.requests] == [(size,) for size in SIZES]
    assert not [note for note in trace.notes if "skipped" in note]


def test_azures_columns(tmp_path):
    rows = "2023-11-16 18:00:00.1000000,300,40\n2023-11-16 18:00:04.3500000,20,9\n"
    content = gzip.compress(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}".encode())
    last = read(tmp_path, content, "trace.csv.gz").requests[-1]
    assert (round(last.at_ms), last.lengths, last.output, last.task) == (4250, (20,), 9, "generate")


def test_mooncakes_times_are_ms_and_are_spread_over_their_steps(tmp_path):
    rows = [
        {"timestamp": n // 10 * 3000, "input_length": 900, "output_length": 5, "hash_ids": [0, n]}
        for n in range(200)
    ]
    content = "\n".join(map(json.dumps, rows))
    trace = read(tmp_path, content, "trace.jsonl")
    assert len({request.at_ms for request in trace.requests}) == 200
    assert (59 < trace.span_s < 60, trace.requests[7].prefix) == (True, (0, 7))
    assert any("steps of 3 s" in note for note in trace.notes)
    assert read(tmp_path, content, "trace.jsonl", spreads=False).span_s == 57


def test_burstgpts_failures_are_skipped_and_its_log_types_are_workloads(tmp_path):
    head = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    rows = "5,ChatGPT,400,20,420,API log\n9,GPT-4,90,0,90,API log\n45,ChatGPT,7,3,10,Chat log\n"
    trace = read(tmp_path, head + rows)
    found = [(each.at_ms, each.workload, each.tokens, each.output) for each in trace.requests]
    assert found == [(0, "API log", 400, 20), (40_000, "Chat log", 7, 3)]
    assert "failed, with no response: 1 (first at line 3)" in trace.notes[0]


def test_columns_can_be_mapped_and_every_field_is_read(tmp_path):
    content = (
        "when,n,k,team,Stream,slo_s,endpoint\n1,10,4,a,yes,2,/v1/embeddings\n2,6,,b,0,,/speech\n"
    )
    trace = read(tmp_path, content, mapped={"time": "when", "input": "n", "inputs": "k"})
    assert [(r.lengths, r.workload, r.streams, r.budget_ms, r.task) for r in trace.requests] == [
        ((3, 3, 2, 2), "a", True, 2000, "embed"),
        ((6,), "b", False, None, "speak"),
    ]


def test_generation_is_not_taken_for_embeddings(tmp_path):
    rows = [{"time": n, "tokens": 5, "model": "m"} for n in range(1200)]
    rows[-1]["completion_tokens"] = 9
    trace = read(tmp_path, "\n".join(map(json.dumps, rows)))
    assert ({r.task for r in trace.requests}, trace.requests[-1].output) == ({"generate"}, 9)
    assert "1,199 generation requests have no output length" in trace.notes[-1]


def test_skipped_rows_are_counted_and_reported(tmp_path):
    trace = read(tmp_path, "time,tokens\n1,5\n2,many\n3,-4\n4,\nsoon,5\n6,5\n")
    assert len(trace.requests) == 2
    assert trace.notes[:3] == [
        "Rows skipped, as their 'tokens' cannot be read: 2 (first at line 3: 'many').",
        "Rows skipped, with no size: 1 (first at line 5).",
        "Rows skipped, as their time cannot be read: 1 (first at line 6: 'soon').",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("when,tokens\n1,5\n", "no column 'time'.*--map time=COLUMN"),
        ("time,n\n1,5\n", "--map input=COLUMN"),
        ("time,tokens\n", "no rows"),
        ("time,tokens\nx,5\n", "no row that can be used.*line 2"),
        ("time,tokens\n01/02/2026 10:00,5\n02/02/2026 10:00,5\n", "--day-first"),
        ("time,tokens\n46094.5,5\n46094.6,5\n", "--time-unit days"),
        ('time,tokens\n"1,500",5\n"2,500",5\n', "comma may be decimal"),
        ("time,tokens\n0,5\n1770000000,5\n1770000001,5\n", "fix its times"),
        ('[{"time": 1, "tokens": 5}]', "JSON array"),
        ('{"version": 2, "time": 1, "route": "", "lengths": [5]}', "newer Headway"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, content, message):
    with pytest.raises(SetupError, match=message):
        read(tmp_path, content)


def test_an_ambiguous_clock_can_be_explained(tmp_path):
    content = "time,tokens\n01/02/2026 10:00,5\n02/02/2026 10:00,5\n"
    assert read(tmp_path, content, day_first=True).span_s == 86_400
    assert read(tmp_path, content, day_first=False).span_s == 31 * 86_400
    assert read(tmp_path, "time,tokens\n46094.5,5\n46094.75,5\n", unit="days").span_s == 21_600
