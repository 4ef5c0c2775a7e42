"""The command, run as a user runs it."""

import json
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest
from support.serving import ENVIRONMENT
from support.tiny import write_model
from tokenizers import Tokenizer

from draftline import LLM

COMMAND = [sys.executable, "-P", "-m", "draftline"]
LETTERS = [f"--logit-bias={token}=100" for token in range(64, 90)]


def run(*arguments, stdin="", **more):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=60,
        env=ENVIRONMENT,
        **more,
    )


def test_the_answer_goes_to_standard_output_and_the_rest_to_standard_error(target, draft, plain):
    done = run(
        "generate",
        "-m",
        target,
        "--draft",
        draft,
        "--draft-tokens=2",
        "--max-tokens=20",
        *LETTERS,
        stdin="héllo",
    )
    bias = dict.fromkeys(range(64, 90), 100)
    expected = plain.chat([{"role": "user", "content": "héllo"}], max_tokens=20, logit_bias=bias)
    assert (done.returncode, done.stdout) == (0, expected.text + "\n")
    assert all(
        phrase in done.stderr for phrase in ("loading", "tokens/s", "per target pass", "acceptance")
    )


def test_json_with_sampling_flags_and_a_prediction(target, plain, tmp_path):
    (tmp_path / "expected.txt").write_text("some text")
    flags = (
        "--raw --json --logprobs=2 --temperature=0.8 --seed=4 --top-k=9 --max-tokens=9 --draft=none"
    )
    done = run(
        "generate", "abc", "-m", target, "--prediction", tmp_path / "expected.txt", *flags.split()
    )
    record = json.loads(done.stdout)
    expected = plain.generate("abc", logprobs=2, temperature=0.8, seed=4, top_k=9, max_tokens=9)
    assert record["token_ids"] == expected.token_ids
    assert record["logprobs"][3]["logprob"] == expected.logprobs[3].logprob
    assert record["stats"]["generated_tokens"] == 9


def test_piped_text_is_appended_on_request(target, plain):
    flags = ["--raw", "--json", "--max-tokens=9", "--stdin"]
    done = run("generate", "Sum this up.", "-m", target, *flags, stdin="The tap leaks.")
    expected = plain.generate("Sum this up.\n\nThe tap leaks.", max_tokens=9)
    record = json.loads(done.stdout)
    assert record["token_ids"] == expected.token_ids
    assert record["stats"]["prompt_tokens"] == expected.stats.prompt_tokens
    assert "warning" not in done.stderr


def test_input_in_a_pipe_is_noticed_on_any_system(target):
    for text in ("next", ""):
        done = run("generate", "a", "-m", target, "--max-tokens=2", stdin=text)
        assert ("add --stdin" in done.stderr) == bool(text)


@pytest.mark.posix
@pytest.mark.parametrize(
    ("script", "left"),
    [
        ('echo next | { "$@"; cat; }', True),
        ('echo next > lines; { "$@"; cat; } < lines', True),
        ('true | "$@"', False),
        ('"$@" < /dev/null', False),
        ('"$@" <&-', False),
    ],
)
def test_input_beside_an_argument_is_left_with_a_warning(target, tmp_path, script, left):
    command = [*COMMAND, "generate", "a", "-m", target, "--max-tokens=2", *LETTERS]
    done = subprocess.run(
        ["sh", "-c", script, "sh", *command],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=ENVIRONMENT,
    )
    assert "2 tokens" in done.stderr
    assert ("add --stdin" in done.stderr, done.stdout.endswith("next\n")) == (left, left)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-tokens=5"], "--max-tokens 5"),
        (["--max-context=8"], "the end of the context"),
        (["--max-tokens=5", "--stop=a"], ""),
    ],
)
def test_the_closing_line_says_what_cut_the_answer(target, flags, cause):
    letter = Tokenizer.from_file(f"{target}/tokenizer.json").token_to_id("a")
    done = run("generate", "abc", "--raw", "-m", target, f"--logit-bias={letter}=100", *flags)
    assert done.returncode == 0
    assert done.stderr.splitlines()[-1].partition("; cut short by ")[2] == cause


def test_help_shows_a_type_only_for_flags_that_take_a_value():
    lines = run("generate", "--help").stdout.splitlines()
    typed = {line.split()[1]: "<" in line for line in lines if line[2:4] == "--"}
    assert typed["--max-tokens"]
    assert not any(typed[flag] for flag in ("--raw", "--speculate", "--help"))


def test_version():
    done = run("--version")
    assert (done.returncode, done.stdout) == (0, f"draftline {version('draftline')}\n")


def test_ngram_is_lookup_unless_it_is_a_folder(target, tmp_path, monkeypatch):
    def names(*drafts):
        return [drafter["name"] for drafter in LLM(target, draft=drafts).describe()["drafters"]]

    monkeypatch.chdir(tmp_path)
    assert names("ngram") == names("ngram", "lookup") == ["lookup"]
    assert names("auto", "ngram") == ["lookup", "learned"]
    shutil.copytree(target, tmp_path / "ngram")
    assert names("ngram") == ["ngram"]


def test_show_drafts(target, draft):
    done = run(
        "generate",
        "abc",
        "-m",
        target,
        "--draft",
        draft,
        "--draft-tokens=3",
        "--show-drafts",
        *LETTERS,
    )
    assert "\x1b[32m" in done.stdout
    assert "\x1b[31m" in done.stdout


def test_chat_reuses_the_cache(target):
    done = run("chat", "-m", target, "--max-tokens=5", *LETTERS, stdin="one\ntwo\n/clear\nsix\n")
    assert [len(line) for line in done.stdout.splitlines()] == [5, 5, 5]
    assert "read 21 of 21" in done.stderr
    assert "read 23 of 48" in done.stderr


def test_bench(target, draft, tmp_path):
    table = run("bench", "-m", target, "--draft", draft, "--max-tokens=12", "--tree-nodes=3").stdout
    assert all(
        phrase in table for phrase in ("code", "overall", "8/8", "Acceptance by draft position")
    )

    (tmp_path / "mine.py").write_text(
        "from draftline.spec_decode.drafters.lookup import LookupDrafter as Mine"
    )
    (tmp_path / "p.txt").write_text("one\ntwo\n")
    flags = "--json --prompts=p.txt --draft=mine:Mine --temperature=1 --seed=1 --max-tokens=9"
    record = json.loads(
        run("bench", "-m", target, "--draft", draft, *flags.split(), cwd=tmp_path).stdout
    )
    assert (record["format_version"], record["overall"]["identical"]) == (1, 2)
    assert [drafter["name"] for drafter in record["loaded"]["drafters"]] == [str(draft), "lookup"]
    assert (record["settings"]["seed"], len(record["prompts"])) == (1, 2)
    assert record["versions"]["draftline"]
    assert record["hardware"]["processor"]


@pytest.mark.parametrize("flags", [[], ["--concurrency=2"]])
def test_a_drafter_that_raises_fails_the_benchmark(target, tmp_path, flags):
    (tmp_path / "mine.py").write_text("class Mine:\n def start(self, context):\n  return 1 / 0")
    flags = ["--draft=mine:Mine", "--max-tokens=9", "--draft-tokens=2", *flags]
    done = run("bench", "-m", target, *flags, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert 'mine.py", line 3' in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: the drafter Mine failed")


def test_spec_bench(target, command, tmp_path, plain):
    rows = [
        {"question_id": 81, "category": "writing", "turns": ["one", "two"]},
        {"question_id": 321, "category": "qa", "turns": ["three"]},
    ]
    (tmp_path / "question.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["bench", "-m", target, "--prompts", tmp_path / "question.jsonl", "--max-tokens=6"]
    record = json.loads(command(*flags, "--json")[1])
    first, second, _ = record["prompts"]
    assert [message["content"] for message in second["prompt"]] == [
        "one",
        first["plain"]["text"],
        "two",
    ]
    assert second["speculative"]["text"] == plain.chat(second["prompt"], max_tokens=6).text
    questions = {task: row["questions"] for task, row in record["spec_bench"].items()}
    assert questions == {"mt_bench": 1, "qa": 1, "overall": 2}
    assert re.search(r"Multi-turn +Transl. +Summar. +QA +Math +RAG +Overall", command(*flags)[1])


def test_log_levels(target):
    assert "Traceback" in run("generate", "a", "-m", "./gone", "--log-level=debug").stderr
    assert "Traceback" in run("--log-level=debug", "generate", "a", "-m", "./gone").stderr
    quiet = run("generate", "a", "-m", target, "--max-tokens=1", "--log-level=warning")
    assert [line[:7] for line in quiet.stderr.splitlines()] == ["1 token"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "a", "--log-level=loud"], "--log-level"),
        (["generate"], "prompt is empty"),
        (["generate", "a", "--stdin"], "standard input is empty"),
        (["generate", "x" * 2000], "shorten"),
        (["generate", "a", "--temperature=nan"], "temperature"),
        (["generate", "a", "--max-tokens=many"], "--max-tokens"),
        (["generate", "a", "--logit-bias=5"], "ID=BIAS"),
        (["generate", "a", "--draft=./gone"], "no folder"),
        (["generate", "a", f"--draft={Path('/gone/model.gguf').absolute()}"], "no file"),
        (["generate", "a", "--prediction=gone.txt"], "cannot read gone.txt"),
        (["generate", "a", "--colour"], "--colour"),
        (["bench", "--prompts=gone.jsonl"], "cannot read gone.jsonl"),
    ],
)
def test_bad_input_is_one_line(target, arguments, cause):
    done = run(*arguments, "-m", target)
    assert done.returncode
    assert not done.stdout
    assert "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: ")
    assert cause in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "ending", [pytest.param("interrupt", marks=pytest.mark.posix), "closed pipe"]
)
def test_it_ends_quietly(tmp_path, ending):
    model = write_model(tmp_path, max_position_embeddings=10**6)
    allow_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [*COMMAND, "generate", "a", "-m", model, "--draft=none", "--max-tokens=50000", *LETTERS],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=allow_interrupts if ending == "interrupt" else None,
        env=ENVIRONMENT,
    ) as process:
        process.stdout.read(5)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(timeout=30) != 0
        assert process.stderr.read().decode() == f"loading {model}\n"


@pytest.mark.skipif(sys.platform != "win32", reason="they run here")
@pytest.mark.parametrize("arguments", ["train draft --prompts=p --out=o", "serve --replicas=2"])
def test_what_windows_lacks(command, arguments):
    status, _, errors = command(*arguments.split())
    assert status == 2 and "WSL 2" in errors
