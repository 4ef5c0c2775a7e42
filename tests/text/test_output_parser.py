import pytest

from draftline.text.conversation import Function
from draftline.text.formats.registry import format_of
from draftline.text.output_parser import OutputParser

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call> é"}}\n</tool_call>'
MADE = ("call", CALL)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" plain <th <tool_ text \n", [("content", " plain <th <tool_ text \n")]),
        ("<thin", [("content", "<thin")]),
        ("a <think>b</think>", [("content", "a <think>b</think>")]),
        ("\n<think>\na <b\n</think>\n\nc ", [("reasoning", "a <b"), ("content", "c ")]),
        ("<think>cut off</thi", [("reasoning", "cut off</thi")]),
        (f"<think>{CALL}</think>", [("reasoning", CALL)]),
        (f"So:\n{CALL}\n{CALL}\nend", [("content", "So:"), MADE, MADE, ("content", "end")]),
        (CALL.removesuffix("</tool_call>"), [("call", CALL.removesuffix("\n</tool_call>"))]),
        (CALL[:30], [("content", CALL[:30])]),
        (f"<tool_call>[]</tool_call>{CALL}", [("content", "<tool_call>[]</tool_call>"), MADE]),
        (CALL.replace("}}", '}} x"}}'), [("content", CALL.replace("}}", '}} x"}}'))]),
    ],
)
def test_text_splits_the_same_however_it_arrives(text, expected, size):
    parser, spans = (
        OutputParser(format_of(lambda word: False, ()), "opening", {"f": Function("f")}),
        [],
    )
    for first in range(0, len(text), size):
        spans += parser.push(text[first : first + size], last=first + size >= len(text))
    assert "".join(span.text for span in spans) == text
    parts = []
    for kind, piece, call, _ in spans:
        assert kind != "call" or call == ("f", {"a": "</tool_call> é"})
        if piece and kind != "markup":
            joins = parts and parts[-1][0] == kind != "call"
            parts.append(
                (kind, parts.pop()[1] + piece if joins else piece.strip() if call else piece)
            )
    assert parts == expected
