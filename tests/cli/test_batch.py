"""`draftline batch`, run as a user runs it."""

import fcntl
import json
import subprocess
import sys

import pytest
from support.serving import ENVIRONMENT, eventually

from draftline import offline
from draftline.text.prompts import Prompt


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
    assert [row["line"] for row in job.rows()] == [1, 2, 9]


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
    with job.output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another job" in job.run().stderr


def test_rows_are_known_by_the_keys_of_format_1():
    row = Prompt("line 1", "all", "a", "line 1", {"prompt": "a"})
    assert list(offline.keyed([row, row])) == ["b4199e33255db273-1", "b4199e33255db273-2"]
