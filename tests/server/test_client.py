"""The official client against a real server process."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import openai
import pydantic
import pytest
from support.serving import HELLO, Server
from support.tiny import EOS, edit_json, write_json, write_model
from tokenizers import Tokenizer

from draftline import LLM

LETTERS = {str(token): 100 for token in range(64, 90)}
GREEDY = {"temperature": 0, "max_tokens": 30}


class Weather(pydantic.BaseModel):
    city: Annotated[str, pydantic.Field(max_length=8)]
    unit: Literal["celsius", "fahrenheit"]
    windy: bool


TOOLS = [
    openai.pydantic_function_tool(Weather, name="weather"),
    {"type": "function", "function": {"name": "now", "description": "The time."}},
]


def test_chat_is_the_librarys_answer_with_its_figures(server, plain):
    reply, expected = server.chat(**GREEDY), plain.chat(HELLO, **GREEDY)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (reply.object, reply.model, choice.finish_reason) == ("chat.completion", "any", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        expected.stats.prompt_tokens,
        30,
    )
    assert reply.speculation["accepted_tokens"] > 0
    assert reply.speculation["accepted_tokens"] == sum(
        counts["accepted_tokens"] for counts in reply.speculation["by_drafter"].values()
    )
    off = server.chat(**GREEDY, extra_body={"speculate": False})
    assert (off.choices, off.speculation["drafted_tokens"]) == (reply.choices, 0)
    assert [model.id for model in server.client.models.list()] == ["any"]
    assert server.client.models.retrieve("any").object == "model"


def test_the_ways_that_clients_spell_a_conversation(server, plain):
    messages = [
        {
            "role": "developer",
            "content": [{"type": "text", "text": text} for text in ("Be ", "brief")],
        },
        {"role": "assistant", "content": None, "refusal": None, "annotations": []},
        *HELLO,
    ]
    usual = [
        {"role": "system", "content": "Be \nbrief"},
        {"role": "assistant", "content": ""},
        *HELLO,
    ]
    stops = [f"never {number}" for number in range(14)]
    reply = server.chat(
        messages, temperature=0, max_completion_tokens=9, stop=stops, user="x", seed=None
    )
    assert reply.choices[0].message.content == plain.chat(usual, max_tokens=9).text


def test_sampling_options_reach_the_engine(server, plain):
    options = {"temperature": 0.9, "top_p": 0.8, "seed": 5, "max_tokens": 40, "stop": "q"}
    options |= {"presence_penalty": 0.5, "frequency_penalty": 1, "logit_bias": LETTERS}
    more = {"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.1}
    first, second = server.chat(n=2, extra_body=more, **options).choices
    expected = plain.chat(HELLO, **options, **more)
    assert (first.message.content, first.finish_reason) == (expected.text, expected.finish_reason)
    assert (second.index, second.message.content != expected.text) == (1, True)


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_chat_stream(server, include_usage):
    options = {
        "temperature": 1,
        "seed": 2,
        "max_tokens": 25,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = server.chat(**options)
    chunks = list(
        server.chat(stream=True, stream_options={"include_usage": include_usage}, **options)
    )
    assert [bool(chunk.usage) for chunk in chunks] == [False] * (len(chunks) - 1) + [include_usage]
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], 50)
    assert chunks[-1].speculation["target_passes"]
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        *own, last = [
            chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index
        ]
        assert [choice.delta.role for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert "".join(choice.delta.content or "" for choice in own) == choice.message.content
        assert [
            entry for choice in own[1:] for entry in choice.logprobs.content
        ] == choice.logprobs.content
        assert (last.finish_reason, last.delta.content) == ("length", None)
        assert not any(choice.finish_reason for choice in own)


def test_minus_one_is_a_random_seed_and_no_limit(server):
    options = {"temperature": 2, "max_tokens": 30, "seed": -1, "logit_bias": LETTERS}
    assert len({server.complete("ab", **options).choices[0].text for _ in range(3)}) == 3

    options = {"temperature": 0, "logit_bias": LETTERS}
    whole_context = server.chat(**options).usage.total_tokens
    assert server.complete("ab", max_tokens=-1, **options).usage.total_tokens == whole_context
    assert server.chat(max_completion_tokens=-1, **options).usage.total_tokens == whole_context


def test_logprobs(server, plain):
    expected = plain.chat(HELLO, logprobs=3, **GREEDY)
    entries = server.chat(logprobs=True, top_logprobs=3, **GREEDY).choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == [token.logprob for token in expected.logprobs]
    assert [entry.logprob for entry in entries[0].top_logprobs] == [
        logprob for _, logprob in expected.logprobs[0].top
    ]
    assert (
        bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace")
        == expected.text
    )
    (choice,) = server.complete("abc", logprobs=2, logit_bias=LETTERS, **GREEDY).choices
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset == list(range(3, 33))
    for token, logprob, top in zip(
        choice.text, choice.logprobs.token_logprobs, choice.logprobs.top_logprobs, strict=True
    ):
        assert top[token] == logprob < 0


def test_completions_take_every_form_of_prompt(server, plain):
    abc, ids = (plain.generate(prompt).text for prompt in ("abc", [1, 2]))
    for prompt, texts in [
        ("abc", [abc]),
        ([1, 2], [ids]),
        (["abc", '"#'], [abc, ids]),
        ([[1, 2]], [ids]),
    ]:
        reply = server.complete(prompt, temperature=0, max_tokens=512, n=2)
        assert [choice.text for choice in reply.choices] == [
            text for text in texts for _ in range(2)
        ]
    assert reply.usage.prompt_tokens == 2
    assert server.complete("abc").usage.completion_tokens == 16
    chunks = server.complete("abc", stream=True, echo=True, temperature=0, max_tokens=512)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "abc" + abc


def test_parse_with_a_pydantic_model(server):
    reply = server.client.chat.completions.parse(
        model="any", messages=HELLO, response_format=Weather
    )
    assert isinstance(reply.choices[0].message.parsed, Weather)
    assert reply.speculation["by_drafter"]["grammar"]["accepted_tokens"] > 5


def test_tools_that_are_forced_work_on_any_model(server):
    named = {"type": "function", "function": {"name": "weather"}}
    reply = server.client.chat.completions.parse(
        model="any", messages=HELLO, tools=TOOLS[:1], tool_choice=named
    )
    (choice,) = reply.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Weather)

    chunks = list(server.chat(tools=TOOLS, tool_choice="required", stream=True))
    delta, *more = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    arguments = "".join(each.function.arguments for each in (delta, *more))
    assert {(each.index, each.id, each.function.name) for each in more} <= {(0, None, None)}
    assert (delta.index, delta.type, delta.id[:5]) == (0, "function", "call_")
    assert (delta.function.name, len(json.loads(arguments))) in [
        ("now", 0),
        ("weather", 3),
    ]
    assert chunks[-1].choices[0].finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    later = server.chat([*HELLO, choice.message, result], tools=TOOLS, tool_choice="none", **GREEDY)
    assert later.usage.prompt_tokens > len(
        "Hello" + call.function.arguments + "sunny" + "<tool_call>" * 4
    )


def test_predictions(server):
    options = GREEDY | {"logit_bias": LETTERS, "frequency_penalty": 2}
    expected = server.chat(**options)
    text = expected.choices[0].message.content
    assert expected.usage.completion_tokens_details.accepted_prediction_tokens == 0
    for content, right in [(text, True), ([{"type": "text", "text": "0123456789"}], False)]:
        reply = server.chat(prediction={"type": "content", "content": content}, **options)
        details = reply.usage.completion_tokens_details
        assert reply.choices == expected.choices
        assert (
            (details.accepted_prediction_tokens > 15)
            if right
            else not details.accepted_prediction_tokens
        )


@pytest.mark.parametrize(
    ("options", "error", "code"),
    [
        (
            {"messages": [{"role": "user", "content": "x" * 1100}]},
            openai.BadRequestError,
            "context_length_exceeded",
        ),
        (
            {"messages": [{"role": "user", "content": "x" * 10**6}]},
            openai.BadRequestError,
            "context_length_exceeded",
        ),
        ({"model": "other"}, openai.NotFoundError, "model_not_found"),
        ({"web_search_options": {}}, openai.BadRequestError, "unsupported_parameter"),
        ({"reasoning_effort": "some"}, openai.BadRequestError, None),
        ({"temperature": -1}, openai.BadRequestError, None),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_errors(server, options, error, code, stream):
    with pytest.raises(error) as caught:
        server.client.chat.completions.create(
            **{"model": "any", "messages": HELLO} | options, stream=stream
        )
    assert (caught.value.code, caught.value.type) == (code, "invalid_request_error")


def test_a_salt_separates_cached_prefixes(server):
    def cached(salt):
        reply = server.complete("salted " * 20, max_tokens=2, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(letter) for letter in "aaba"] == [0, 139, 0, 139]


def test_sixteen_at_once_under_a_small_budget_equal_their_solo_answers(target, draft, plain):
    asks = [
        (
            [index + 1] * (5 + 9 * index),
            {"max_tokens": 300 - 9 * index, "temperature": index % 2, "seed": index},
        )
        for index in range(16)
    ]
    with Server(target, "--draft", draft, "--draft=lookup", "--kv-memory=1MB") as server:
        with ThreadPoolExecutor(16) as pool:
            replies = list(pool.map(lambda ask: server.complete(ask[0], **ask[1]), asks))
        assert server.metric("pauses") > 0
    assert [reply.choices[0].text for reply in replies] == [
        plain.generate(prompt, **options).text for prompt, options in asks
    ]


THINKING = "<think>\nIt rains.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Use <tool_call>.{% endif %}"
    "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
    "{{ call.function.arguments.city }}{% endfor %}{% endfor %}{{ opening }}"
)


@pytest.fixture(scope="module")
def fluent(tmp_path_factory):
    """Its template knows tools. Whole phrases are tokens, so a bias can put words in its mouth."""
    folder = write_model(tmp_path_factory.mktemp("fluent"), vocab_size=270, eos_token_id=EOS)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([THINKING, "Let me see.\n", CALL, "done</think>"])
    tokenizer.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    write_json(
        folder / "generation_config.json",
        {"temperature": 0.3, "top_k": 5, "repetition_penalty": 1.1},
    )
    with Server(folder) as server:
        yield server


def saying(*tokens):
    biases = {str(token): 100 - 20 * index for index, token in enumerate([*tokens, EOS])}
    return {"logit_bias": biases, "temperature": 0, "extra_body": {"repetition_penalty": 100}}


def test_reasoning_content_and_a_call_that_the_model_chooses(fluent):
    options = saying(258, 259, 260) | {"tools": TOOLS[1:]}
    (choice,) = fluent.chat(**options).choices
    assert (choice.message.reasoning_content, choice.message.content) == (
        "It rains.",
        "Let me see.",
    )
    assert [
        (call.function.name, call.function.arguments) for call in choice.message.tool_calls
    ] == [("now", "{}")]
    assert choice.finish_reason == "tool_calls"
    with fluent.client.chat.completions.stream(
        model=fluent.model, messages=HELLO, **saying(258, 259), tools=TOOLS[:1]
    ) as stream:
        assert stream.get_final_completion().choices[0].message.content == "Let me see.\n"
    for more in ({"parallel_tool_calls": False}, {"tools": TOOLS}):
        assert fluent.chat(**options | more).choices[0].message.tool_calls[0].function.name == "now"
    assert CALL in fluent.chat(**options, tool_choice="none").choices[0].message.content


def test_reasoning_that_the_template_opens(fluent):
    options = saying(261, 259)
    options["extra_body"]["chat_template_kwargs"] = {"opening": "<think>\n"}
    message = fluent.chat(**options).choices[0].message
    assert (message.reasoning_content, message.content) == ("done", "Let me see.\n")


def test_the_generation_config_gives_the_defaults_and_suffix_fills_in(fluent):
    llm, options = LLM(fluent.model), {"seed": 1, "max_tokens": 20}
    expected = llm.generate(
        [262, 64, 263, 65, 264], temperature=0.3, top_k=5, repetition_penalty=1.1, **options
    )
    assert fluent.complete("a", suffix="b", **options).choices[0].text == expected.text
