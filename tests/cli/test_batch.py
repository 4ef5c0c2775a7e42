"""`draftline batch`, run as a user runs it."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support.privacy import is_private
from support.serving import ENVIRONMENT, eventually
from support.tiny import edit_json, write_model

from draftline.batch import keys
from draftline.batch.results import ResultsFile
from draftline.prompts.rows import Prompt, read_prompts


@pytest.fixture
def job(target, tmp_path):
    class Job:
        prompts, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

        def command(self, *flags):
            files = [self.prompts, "-o", self.output, "-m", target]
            return [sys.executable, "-m", "draftline", "batch", *files, "--raw", *flags]

        def run(self, *flags):
            return subprocess.run(
                self.command(*flags), capture_output=True, text=True, env=ENVIRONMENT, timeout=120
            )

        def rows(self):
            rows = map(json.loads, self.output.read_bytes().splitlines())
            return sorted(rows, key=lambda row: row["line"])

    return Job()


def test_a_job_that_is_killed_and_run_again_gives_every_row_once(job, plain):
    prompts = [f"row {index % 50}" for index in range(60)]
    job.prompts.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    flags = ["--max-tokens=150", "--temperature=1", "--seed=3", "--concurrency=4"]
    process = subprocess.Popen(job.command(*flags), stderr=subprocess.DEVNULL, env=ENVIRONMENT)
    eventually(lambda: job.output.exists() and job.output.read_bytes().count(b"\n") > 2)
    process.kill()
    process.wait()
    written = job.output.read_bytes()
    assert written.count(b"\n") < 60
    job.output.write_bytes(written[:-40])  # as if the kill had come in the middle of a row

    assert job.run(*flags).returncode == 0
    expected = [
        plain.generate(prompt, max_tokens=150, temperature=1, seed=3).token_ids
        for prompt in prompts
    ]
    assert [(row["line"], row["token_ids"]) for row in job.rows()] == list(enumerate(expected, 1))
    finished = job.output.read_bytes()
    assert "loading" not in job.run(*flags).stderr
    assert job.output.read_bytes() == finished


def test_bad_rows_are_named_and_can_be_mended(job, plain):
    lines = [
        b'{"id": 7, "prompt": "a", "max_tokens": 3}',
        b'{"prompt": "b"',
        b"",
        b'{"text": "c"}',
        b'{"prompt": "caf\xe9"}',
        b'{"prompt": "%s"}' % (b"x" * 2000),
        b'{"prompt": "d", "temperature": -1}',
        b"12 monkeys",
        b'{"messages": [{"role": "user", "content": "e"}]}',
    ]
    job.prompts.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    done = job.run("--max-tokens=5")
    assert done.returncode == 1
    assert [number for number in range(1, 10) if f"line {number}:" in done.stderr] == [
        2,
        4,
        5,
        6,
        7,
        8,
    ]
    first, last = job.rows()
    assert (first["id"], first["text"], last["line"]) == (
        7,
        plain.generate("a", max_tokens=3).text,
        9,
    )
    job.prompts.write_bytes(b"\n".join([lines[0], lines[1] + b"}", lines[-1]]))
    assert job.run("--max-tokens=5").returncode == 0
    assert [row["line"] for row in job.rows()] == [1, 2, 3]


def test_a_file_that_is_not_this_jobs_is_left_alone(job, tmp_path):
    job.prompts.write_text('{"prompt": "a"}')
    (tmp_path / "schema.json").write_text('{"type": "boolean"}')
    assert job.run("--response-format", tmp_path / "schema.json").returncode == 0
    assert job.rows()[0]["text"] in ("true", "false")
    written = job.output.read_bytes()
    later = written.replace(b'"format_version": 1', b'"format_version": 2')
    for content, cause in [
        (written, "other options"),
        (later, "upgrade"),
        (b'{"prompt": "a"}', "not a result"),
        (b"notes", "not a result"),
    ]:
        job.output.write_bytes(content)
        done = job.run()
        assert (done.returncode, job.output.read_bytes()) == (2, content)
        assert cause in done.stderr
    job.output.write_bytes(written)
    with closing(ResultsFile(job.output)):
        assert "another job" in job.run().stderr
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl", "schema.json"}


def test_rows_are_known_by_the_keys_of_format_1():
    row = Prompt("line 1", "all", "a", "line 1", {"prompt": "a"})
    assert list(keys.keyed([row, row])) == ["b4199e33255db273-1", "b4199e33255db273-2"]


def test_a_tables_rows_keep_the_keys_of_format_1(tmp_path):
    (tmp_path / "p.csv").write_text("ID,Prompt,Max Tokens,seed\n7,12,5,\n")
    record = {"id": "7", "prompt": "12", "max tokens": 5}
    assert list(keys.keyed(read_prompts(tmp_path / "p.csv"))) == [f"{keys.fingerprint(record)}-1"]


@pytest.fixture
def rerun(command, tmp_path, monkeypatch):
    """Answers a file of the given text, beside the model m. Gives the results by id."""
    monkeypatch.chdir(write_model(tmp_path / "m").parent)

    def run(text, *flags):
        Path("in.txt").write_text(text)
        status, _, errors = command(
            "batch", "in.txt", "-oout.jsonl", "-mm", "--max-tokens=4", *flags
        )
        if status:
            return errors
        rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
        assert len({row["id"] for row in rows}) == len(rows)
        return {row["id"]: row for row in rows}

    return run


def test_results_follow_lines_that_move(rerun):
    before = rerun("a\nb\n")
    Path("out.jsonl").chmod(0o600)
    after = rerun("new\nb\na\n")
    assert {name: (row["line"], row["prompt"]) for name, row in after.items()} == {
        "line 1": (1, "new"),
        "line 2": (2, "b"),
        "line 3": (3, "a"),
    }
    assert after["line 3"]["stats"] == before["line 1"]["stats"]  # so it was not answered again
    assert sys.platform == "win32" or is_private(Path("out.jsonl"))  # which has no modes


def test_the_answer_to_an_edited_row_is_set_aside(rerun):
    before = rerun('{"id": 1, "prompt": "a"}\n{"id": 2, "prompt": "b"}\n{"prompt": "c"}')
    after = rerun('{"id": 1, "prompt": "edited"}')
    assert {name: row["prompt"] for name, row in after.items()} == {1: "edited", 2: "b"}
    aside = list(map(json.loads, Path("out.superseded.jsonl").read_text().splitlines()))
    assert sorted(aside, key=lambda row: row["line"]) == [before[1], before["line 3"]]


def test_a_model_is_known_by_its_files(rerun):
    before = rerun("a")
    shutil.copytree("m", "copy")
    assert rerun("a", "-m./m") == rerun("a", "-mcopy") == before
    assert "other options" in rerun("a\nb", "--max-context=64")
    edit_json(Path("copy/tokenizer_config.json"), chat_template="{{ messages[0].content }}")
    assert "another model" in rerun("a\nb", "-mcopy")
    write_model(Path("m"), blur=0.01)
    assert "another model" in rerun("a\nb")


def test_a_file_that_knew_the_model_by_name_resumes_under_another_spelling(rerun):
    row = rerun("a")["line 1"]
    row["settings"] = keys.fingerprint(keys.settings_of("m", "stored", "auto", 4, False))
    Path("out.jsonl").write_text(json.dumps(row))
    assert rerun("a\nb", "-m./m")["line 1"] == row
