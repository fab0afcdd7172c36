"""Logs as spreadsheets, editors, crashes and rlpyt leave them."""

import math
import re

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.runs.reader import find_logs, read_run

STEPS = "Diagnostics/CumSteps"
LOG = f"{STEPS},ReturnAverage,phase,loss\n1000,-12.5,étude,0.125\n2000,nan,main,1.5e-05\n1003000,1234.567,main,0.375\n"
EXPECTED = {STEPS: [1000, 2000, 1003000], "ReturnAverage": [-12.5, math.nan, 1234.567], "loss": [0.125, 1.5e-5, 0.375]}
GERMAN = LOG.replace(",", ";").replace(".", ",")
HEADER, *ROWS = LOG.splitlines(keepends=True)


@pytest.fixture
def read(tmp_path):
    def write_and_read(log, params="{}"):
        (tmp_path / "progress.csv").write_bytes(log if isinstance(log, bytes) else log.encode())
        (tmp_path / "params.json").write_bytes(params if isinstance(params, bytes) else params.encode())
        return read_run(tmp_path)

    return write_and_read


SAME = {
    "plain": LOG,
    "all that a spreadsheet does": ("\ufeff" + GERMAN.replace("nan", "").replace("\n", "\r\n;;;\r\n")),
    "carriage returns": LOG.replace("\n", "\r"),
    "blank rows": "\n" + LOG.replace("\n", "\n\n , \n"),
    "unicode text": GERMAN.replace(";", "\t").encode("utf-16"),
    "utf-16 with no mark": LOG.encode("utf-16-le"),
    "semicolons only": LOG.replace(",", ";"),
    "sep line": "sep=;\n" + GERMAN,
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', GERMAN).replace(";", ","),
    "thousands points": GERMAN.replace("1003000", "1.003.000").replace("1000", "1.000").replace("1234", "1.234"),
    "thousands commas": LOG.replace("1003000", '"1,003,000"').replace("1000", '"1,000"'),
    "thousands in pairs": LOG.replace("1003000", '"10,03,000"'),
    "thousands apostrophes": LOG.replace(",", ";").replace("1003000", "1'003'000").replace("1234", "1\u2019234"),
    "thousands spaces": GERMAN.replace("1003000", "1\u202f003\u202f000").replace("-12", "\u221212"),
    "formats": LOG.replace("0.125", "12.5%").replace("1003000", "1.003E+06").replace("nan", "#N/A"),
    "full width": LOG.replace("0.125", "\uff10\uff0e\uff11\uff12\uff15"),
    "spaces and empty columns": LOG.replace(",", " , ").replace("\n", ",,\n"),
    "retyped header": LOG.replace(STEPS, "cum steps").replace("ReturnAverage", "RETURN_AVERAGE"),
    "comments": "# by hand\n" + LOG + "# the end\n",
    "header again": HEADER + ROWS[0] + HEADER + "".join(ROWS[1:]),
    "header again in another order": HEADER
    + "".join(ROWS[:2])
    + f"loss,{STEPS},ReturnAverage\n0.375,1003000,1234.567\n",
    "zeros after a power cut": LOG + "\0" * 100,
    "rlpyt's tensors": LOG.replace("0.125", "\"tensor(0.1250, device='cuda:0')\"").replace("-12.5", "[-12.5]"),
}
NOTED = {
    "Windows-1252": LOG.encode("cp1252"),
    "header is on line 3": "My run,2024\n\n" + LOG,
    "last line, 5, is half written": LOG + "1004000,12",
    "line 5 has fewer cells": LOG + "1004000,12\n",
    "open quote": LOG + '1004000,12,"a\nb',
    "line 3 has more cells": HEADER + ROWS[0] + "1500,11500,12,main,0.5\n" + "".join(ROWS[1:]),
    "line 3 has fewer cells": HEADER + ROWS[0] + "1500,0.5\n" + "".join(ROWS[1:]),
    "'Total' in .* line 5": LOG + "Total,1222.067,,0.5\n",
    "'points' in .* line 2": HEADER + ",points,,nats\n" + "".join(ROWS),
    "'#NUM!' in 'ReturnAverage' on line 3": LOG.replace("nan", "#NUM!"),
    "sorted": HEADER + "".join(reversed(ROWS)),
}


@pytest.mark.parametrize("form", SAME)
def test_a_log_that_was_saved_again_reads_the_same(read, form):
    run = read(SAME[form])
    np.testing.assert_equal(run.columns, EXPECTED)
    assert run.notes == []


@pytest.mark.parametrize("note", NOTED)
def test_what_is_left_out_or_guessed_is_said(read, note):
    run = read(NOTED[note])
    np.testing.assert_equal(run.columns, EXPECTED)
    assert re.search(note, run.notes[0])


@pytest.mark.parametrize(
    ("log", "unit"), [(LOG.encode(), 1), (GERMAN.encode(), 1), (LOG.encode("utf-16"), 2)], ids=range(3)
)
def test_a_log_that_is_cut_anywhere_gives_no_wrong_number(read, log, unit):
    for size in range(0, len(log), unit):
        run = read(log[:size])
        for name, values in run.columns.items():
            real = ~np.isnan(values)
            assert values[real].tolist() == np.array(EXPECTED[name])[: len(values)][real].tolist(), log[:size]
        assert run.rows >= log[:size].count(b"\n") - 2


def test_utf_16_that_is_cut_inside_a_character_is_refused(read):
    log = LOG.encode("utf-16")
    for size in range(5, len(log), 2):
        with pytest.raises(rb.FormatError, match="damaged UTF-16"):
            read(log[:size])


@pytest.mark.parametrize("name", ["Δloss", "ε→0", "奖励", "größe"])
def test_a_name_in_utf_8_is_never_taken_for_another_encoding(read, name):
    run = read(f"step,{name}\n0,1.5\n")
    assert list(run.columns) == ["step", name] and run.notes == []


@pytest.mark.parametrize("separator", ";\t")
def test_commas_in_names_and_numbers_are_not_the_separator(read, separator):
    run = read("loss, mean;loss, max\n-14,06;4,5%\n7,62;23,7%\n".replace(";", separator))
    np.testing.assert_equal(run.columns, {"loss, mean": [-14.06, 7.62], "loss, max": [0.045, 0.237]})


def test_a_last_cell_that_may_be_cut_is_a_gap(read):
    run = read(LOG[:-2])
    np.testing.assert_equal(run.columns, {**EXPECTED, "loss": [0.125, 1.5e-5, math.nan]})
    assert "'0.37' may be half written" in run.notes[0]


def test_empty_cells_are_gaps_even_where_the_separators_were_dropped(read):
    run = read("a,b,c\n1,,3\n2\n3,4\n")
    np.testing.assert_equal(run.columns, {"a": [1, 2, 3], "b": [math.nan, math.nan, 4], "c": [3, math.nan, math.nan]})


@pytest.mark.parametrize(
    ("log", "values"),
    [("a;b\n1.000;1,125\n", [1000, 1.125]), ("a;b\n1;1.125\n", [1, 1.125]), ('a,b\n"1,000",1.125\n', [1000, 1.125])],
)
def test_numbers_with_two_readings_are_pointed_out(read, log, values):
    run = read(log)
    assert [column[0] for column in run.columns.values()] == values and "two ways" in run.notes[0]


def test_odd_columns_keep_their_own_values(read):
    run = read(",x,x,Iteration,Diagnostics/Iteration\n0,1,2,3,4\n")
    assert {name: values[0] for name, values in run.columns.items()} == {
        "unnamed": 0, "x": 1, "x (2)": 2, "Iteration": 3, "Diagnostics/Iteration": 4,
    }  # fmt: skip
    assert read("Return\n1,5\n2,25\n").columns["Return"].tolist() == [1.5, 2.25]
    assert read('Steps\n"5,212"\n853\n').columns["Steps"].tolist() == [5212, 853]


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (LOG.replace(".", ","), "decimal commas"),
        ("a;b\n1;0.5\n2;123.456.789\n", r"'0\.5' in 'b' on line 2 .* '123\.456\.789' in 'b' on line 3"),
        ("a;b;c\n0,5;0.5;1.250\n", "mixes notations"),
        ("a;b\n0,5;0.5\n", r"'0\.5' in 'b' on line 2 .* '0,5' in 'a' on line 2"),
        ("a,b;c\n1,5\n", "one cell on line 2.*quote a name"),
        (LOG.replace(",", " "), "one column.*commas, semicolons or tabs"),
        ("".join(ROWS), "begins with numbers"),
        (b"PK\x03\x04" + bytes(50), "workbook"),
        (HEADER + ROWS[0] + '1,"' + ROWS[1] * 100, "quote after line 2"),
        (HEADER + ROWS[0] + '1,"' + ROWS[1] * 10_000, "quote"),
    ],
    ids=range(10),
)
def test_a_log_that_cannot_be_trusted_names_the_cause(read, log, message):
    with pytest.raises(rb.FormatError, match=rf"progress\.csv .*{message}"):
        read(log)


def test_any_damage_gives_a_run_or_a_format_error(read):
    chance = np.random.default_rng(0)
    for _ in range(500):
        log = bytearray((GERMAN if chance.random() < 0.5 else LOG).encode())
        for at in chance.integers(len(log) - 12, size=4):
            log[at : at + chance.integers(4)] = bytes([chance.choice(list(b"\0\xff\"',;\n\r.e-%[ "))])
        try:
            assert len({len(values) for values in read(bytes(log)).columns.values()}) <= 1
        except rb.FormatError as error:
            assert "progress.csv" in str(error)


def test_rlpyts_columns_of_every_version_get_one_name(read):
    for steps, score in [("CumSteps", "ReturnAverage"), ("CumTotalSteps", "ReturnAverage"), (STEPS, "Return/Average")]:
        run = read(f"{steps},CumTime (s),{score}\r\n10,0.5,nan\r\n20,1.0,3.0\r\n")
        assert list(run.columns) == [STEPS, "Diagnostics/CumTime (s)", "ReturnAverage"]


def test_params_are_flattened_without_loss(read):
    params = '{"a": {"b": 1, "c": [1, 2]}, "a.b": 2, "clip": Infinity, "name": "é"}'
    expected = {"a.b": 1, "a.c": [1, 2], "a.b'": 2, "clip": math.inf, "name": "é"}
    assert [read(LOG, params.encode(code)).params for code in ("utf-8-sig", "utf-16", "cp1252")] == [expected] * 3
    for damaged, message in [('{"a": 1,', "line 1"), ("[1]", "not names"), ("[" * 100_000, "too deeply")]:
        with pytest.raises(rb.FormatError, match=rf"params\.json .*{message}"):
            read(LOG, damaged)


def test_each_run_is_found_once(tmp_path):
    for folder in ("a/run_10", "a/run_2", "a/run_2/.ipynb_checkpoints", "empty"):
        (tmp_path / folder).mkdir(parents=True)
        if folder != "empty":
            (tmp_path / folder / "progress.csv").write_text(LOG)
    (tmp_path / "a/run_2/up").symlink_to(tmp_path)
    found = find_logs([tmp_path / "a", tmp_path, tmp_path / "a/run_2/progress.csv", tmp_path / "empty"], notes := [])
    assert [log.parent.name for log in found] == ["run_2", "run_10"] and "empty" in "".join(notes)
    assert "no params.json" in read_run(found[0]).notes[0]
