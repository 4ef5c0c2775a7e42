"""`--trace FILE`"""

import json

import pytest


def test_a_trace_tells_the_whole_answer(command, target, draft, tmp_path):
    trace = tmp_path / "trace.jsonl"
    flags = ["-m", target, "--draft", draft, "--tree-nodes=6", "--max-tokens=40", "--trace", trace]
    for _ in range(2):  # the second replaces the first
        status, output, _ = command("generate", "Hello", "--raw", "--json", *flags)
    result, steps = json.loads(output), [*map(json.loads, trace.read_text().splitlines())]
    assert status == 0
    assert [step["step"] for step in steps] == [*range(len(steps))]
    assert all(step["seconds"] > step["draft_seconds"] + step["target_seconds"] for step in steps)
    sequences = [sequence for step in steps for sequence in step["sequences"]]
    assert [token for seq in sequences for token in seq["committed"]] == result["token_ids"]
    nodes = [node for seq in sequences for node in seq["tree"]]
    assert len(nodes) == result["stats"]["drafted_tokens"]
    assert 0 < sum(node["accepted"] for node in nodes) == result["stats"]["accepted_tokens"]
    assert {node["drafter"] for node in nodes} == {str(draft)}
    assert all(0 < node["probability"] < 1 for node in nodes)
    for seq in sequences:
        path = [index for index, node in enumerate(seq["tree"]) if node["accepted"]]
        assert [seq["tree"][index]["parent"] for index in path] == [-1, *path][: len(path)]
        assert [seq["tree"][index]["token"] for index in path] == seq["committed"][: len(path)]


def test_another_file_is_not_overwritten(command, target, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n')
    status, _, errors = command("generate", "Hello", "-m", target, "--trace", path)
    assert (status, path.read_text()) == (2, '{"prompt": "a"}\n')
    assert "not a trace" in errors


@pytest.mark.parametrize("name", ["missing/trace.jsonl", "."])
def test_a_place_that_cannot_be_written_is_named(command, target, tmp_path, name):
    status, _, errors = command("generate", "Hello", "-m", target, "--trace", tmp_path / name)
    assert status == 1
    assert "cannot write" in errors
