"""`batch` with a template, and into CSV."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.serving import ENVIRONMENT, eventually
from tokenizers import Tokenizer

from draftline.batch.spreadsheet import _inert
from draftline.prompts.rows import read_rows
from draftline.prompts.template import Template

TEMPLATE = "--template=Is this kind? {Review}"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cells(name="out.csv", delimiter=","):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return [*csv.reader(file, delimiter=delimiter)]


def test_rows_keep_their_order_and_their_columns_are_no_options(command, target, plain):
    Path("in.csv").write_text(
        'Shop data\nn;review;Temperature\n2;"é;\n{n}";-5\n3;;7\n4;=1+1\n', "utf-8-sig"
    )
    flags = TEMPLATE, "--system=Be brief.", "--max-tokens=4", "--regex=[a-z]+"
    status, _, errors = command("batch", "in.csv", "-o", "out.csv", "-m", target, *flags)

    def answer(review):
        user = {"role": "user", "content": f"Is this kind? {review}"}
        chat = [{"role": "system", "content": "Be brief."}, user]
        return plain.chat(chat, max_tokens=4, regex="[a-z]+").text

    assert status == 1 and "line 5: Review is empty" in errors
    assert cells(delimiter=";") == [
        ["n", "review", "Temperature", "answer"],
        ["2", "é;\n{n}", "-5", answer("é;\n{n}")],
        ["3", "", "7", ""],
        ["4", "'=1+1", "", answer("=1+1")],
    ]


def test_cells_keep_their_leading_spaces(command, target):
    Path("in.csv").write_text('Review,note\n  a," b\n c"\nd, "e, f"\n"g\nh",  =1')
    assert command("batch", "in.csv", "-o", "out.csv", "-m", target, TEMPLATE, "-n", 1)[0] == 0
    rows = [row[:2] for row in cells()[1:]]
    assert rows == [["  a", " b\n c"], ["d", "e, f"], ["g\nh", "'  =1"]]


def test_an_answer_is_never_a_formula(command, target):
    Path("in.jsonl").write_text('{"prompt": "a", "answer": [1]}\n"b"')
    sign = Tokenizer.from_file(f"{target}/tokenizer.json").token_to_id("=")
    flags = "--max-tokens=2", f"--logit-bias={sign}=100"
    assert command("batch", "in.jsonl", "-o", "out.csv", "-m", target, *flags)[0] == 0
    assert cells() == [["prompt", "answer", "answer 2"], ["a", "[1]", "'=="], ["b", "", "'=="]]
    for cell in ("=A1", "+A1", "-A1", "@SUM(1)", " =1", "\t1+1", "\n=1", "\uff1dA1", "-1+1"):
        assert _inert(cell) == f"'{cell}"


def test_it_resumes_after_a_kill_and_spares_an_edited_file(command, target, plain):
    Path("in.csv").write_text("Review\n" + "".join(f"row {row}\n" for row in range(60)))
    job = ["batch", "in.csv", "-o", "out.csv", "-m", str(target), TEMPLATE, "--raw"]
    job += "--max-tokens=150", "--regex=[a-z]{150}", "--concurrency=2"
    process = subprocess.Popen([sys.executable, "-m", "draftline", *job], env=ENVIRONMENT)
    results = Path("out.csv.jsonl")
    eventually(lambda: results.exists() and results.read_bytes().count(b"\n") > 2)
    process.kill()
    process.wait()
    assert not Path("out.csv").exists()
    assert "already" in command(*job)[2]
    options = {"max_tokens": 150, "regex": "[a-z]{150}"}
    assert cells()[1:] == [
        [f"row {row}", plain.generate(f"Is this kind? row {row}", **options).text]
        for row in range(60)
    ]
    os.utime("out.csv", (results.stat().st_mtime + 5,) * 2)  # as a copy would be
    assert command(*job)[0] == 0
    assert "other options" in command(*job, "--template=Is it? {Review}")[2]
    Path("out.csv").write_text("my notes")
    os.utime("out.csv", (results.stat().st_mtime + 5,) * 2)
    assert "has been edited" in command(*job)[2] and Path("out.csv").read_text() == "my notes"


def test_results_that_the_release_wrote_under_a_csv_name_go_on(command, target):
    Path("in.txt").write_text("a")
    job = "batch", "in.txt", "-m", target, "--max-tokens=3", "--regex=[a-z]+", "-o"
    command(*job, "out.jsonl")
    answer = json.loads(Path("out.jsonl").rename("out.csv").read_bytes())["text"]
    assert "loading" not in command(*job, "out.csv")[2] and cells()[1] == ["a", answer]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-oin.csv", TEMPLATE], "not this job's"),
        (["-oout.csv"], "--template"),
        (["-oout.csv", "--template={Review} {Star}"], "the columns are Review, Stars"),
        (["-oout.csv", "--template={{Review}}"], "names no column"),
    ],
)
def test_refusals(command, flags, cause):
    Path("in.csv").write_text("Review,Stars\nGood,5")
    status, _, errors = command("batch", "in.csv", *flags)
    assert status == 2 and cause in errors and os.listdir() == ["in.csv"]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Review,,\n,,\nName,Review,Stars\nA,good,5", "Review"),
        ('"Order\nnumber",Review\n1,good', "Review"),
        ('Name;"Your\nreview, in ""full"" form"\nA;good', 'Your review, in "full" form'),
        ("Note,Note,Review\na,b,good", "Review"),
    ],
)
def test_headings_as_surveys_have_them(text, name):
    Path("in.csv").write_text(text)
    rows = read_rows(Path("in.csv"), template=Template(f"{{{name}}}"))
    assert [row.content for row in rows.prompts] == ["good"] and not rows.errors
    assert not any('"' in column for column in rows.table.columns[:1])


def test_other_braces_stay():
    filled = Template('{a} {{a}} {} {"k": {"n": 1}} {B c}').fill({"a": "{B c}", "b_c": [2]})
    assert filled == '{B c} {a} {} {"k": {"n": 1}} [2]'
