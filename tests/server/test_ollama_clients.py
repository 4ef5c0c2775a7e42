"""Ollama's clients, on two models of a store that Ollama's own program wrote."""

import asyncio
import json
import urllib.request

import numpy as np
import ollama
import pytest
from gguf_export import export
from langchain_ollama import ChatOllama, OllamaEmbeddings
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from support.ollama import can_run_ollama, create_with_ollama
from support.serving import HELLO, Server
from tokenizers import Tokenizer

from draftline.server.embeddings import Embedder

pytestmark = [
    pytest.mark.skipif(not can_run_ollama(), reason="needs Ollama"),
    pytest.mark.simulation,
]

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SHORT = {"num_predict": 3, "temperature": 0}
CHAT, GENERATE = {"model": "smol", "messages": HELLO}, {"model": "smol", "prompt": "Hello"}
REQUESTS = [
    ("/api/version", None),
    ("/api/tags", None),
    ("/api/show", {"model": "smol"}),
    ("/api/show", {"model": "gone"}),
    ("/api/chat", {"model": "smol"}),
    ("/api/ps", None),
    ("/api/chat", CHAT | {"options": SHORT}),
    ("/api/chat", CHAT | {"options": SHORT, "stream": False, "logprobs": True, "top_logprobs": 2}),
    ("/api/chat", CHAT | {"model": "gone"}),
    ("/api/chat", {"messages": HELLO}),
    ("/api/generate", GENERATE | {"options": SHORT}),
    ("/api/generate", GENERATE | {"options": SHORT, "stream": False, "raw": True}),
    ("/api/generate", {"model": "smol", "keep_alive": 0}),
]
# A small model calls a tool reliably only once it has been shown how.
SHOWN_A_CALL = """
MESSAGE user What is the weather in Rome?
MESSAGE assistant \"\"\"<tool_call>
{"name": "weather", "arguments": {"city": "Rome"}}
</tool_call>\"\"\"
"""


class Capital(BaseModel):
    is_in_europe: bool


def weather(city: str) -> str:
    """Gives the weather.

    Args:
        city: Its name.
    """


@pytest.fixture(scope="module")
def store(tmp_path_factory, smollm):
    root = tmp_path_factory.mktemp("ollama")
    file = export(smollm, "BF16", root)
    more = {"smol": "SYSTEM Be brief.\nPARAMETER temperature 0", "caller": SHOWN_A_CALL * 3}
    for name, lines in more.items():
        (root / name).mkdir()
        (root / name / "Modelfile").write_text(f"FROM {file}\n{lines}")
    folders = [root / name for name in more]
    return root / "store", create_with_ollama(root / "store", folders, REQUESTS)


@pytest.fixture(scope="module")
def switched(store):
    flags = "--ollama", f"--embedding-model=all-minilm={EMBEDDER}"
    with Server(None, *flags, env={"OLLAMA_MODELS": str(store[0])}) as server:
        yield server


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(shape, value[:1])]
    return "number" if type(value) in (int, float) else type(value).__name__


def test_replies_have_ollamas_own_fields(store, switched):
    for (path, body), (status, theirs) in zip(REQUESTS, store[1], strict=True):
        try:  # with no Content-Type of JSON, as in Ollama's examples
            reply = urllib.request.urlopen(switched.url + path, body and json.dumps(body).encode())
        except urllib.error.HTTPError as error:
            reply = error
        ours = [*map(json.loads, reply.read().splitlines())]
        assert reply.status == status, path
        assert [shape(ours[0]), shape(ours[-1])] == [shape(theirs[0]), shape(theirs[-1])], path
        if path == "/api/tags":
            by_name = {model["name"]: model for model in ours[0]["models"]}
            for model in theirs[0]["models"]:
                assert by_name[model["name"]] | {"modified_at": 0} == model | {"modified_at": 0}


def test_the_ollama_package(switched):
    client = ollama.Client(switched.url)
    assert {model.model for model in client.list().models} >= {"smol:latest", "caller:latest"}
    whole = client.chat("smol", HELLO, options={"num_predict": 12})
    pieces = client.chat("smol", HELLO, options={"num_predict": 12}, stream=True)
    assert whole.message.content == "".join(piece.message.content for piece in pieces) != ""
    Capital.model_validate_json(
        client.chat("smol", HELLO, format=Capital.model_json_schema()).message.content
    )

    asked = [{"role": "user", "content": "What is the weather in Paris?"}]
    message = client.chat("caller", asked, tools=[weather], options={"temperature": 0}).message
    assert dict(message.tool_calls[0].function) == {
        "name": "weather",
        "arguments": {"city": "Paris"},
    }
    result = {"role": "tool", "tool_name": "weather", "content": "Rain"}
    assert client.chat("caller", [*asked, message, result], tools=[weather], options=SHORT).done
    assert {model.model for model in client.ps().models} == {"smol:latest", "caller:latest"}

    first = client.generate("smol", "My name is Ada.", options=SHORT)
    second = client.generate("smol", "Who am I?", context=first.context, options=SHORT)
    assert second.context[: len(first.context)] == first.context
    assert "tools" in client.show("smol").capabilities
    with pytest.raises(ollama.ResponseError, match="only reads"):
        client.pull("another")


def test_langchain(switched):
    chat = ChatOllama(
        model="smol", base_url=switched.url, num_predict=20, validate_model_on_init=True
    )
    assert chat.invoke("Hello").content == "".join(piece.content for piece in chat.stream("Hello"))
    assert isinstance(chat.with_structured_output(Capital).invoke("Paris"), Capital)
    caller = ChatOllama(model="caller", base_url=switched.url, temperature=0).bind_tools([weather])
    (call,) = caller.invoke("What is the weather in Paris?").tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Paris"})


def test_retrieval_through_one_url(switched):
    notes = ["The key is under the blue pot.", "Lunch is at noon.", "word " * 400] * 12
    expected = SentenceTransformer(EMBEDDER).encode(notes)
    reply = switched.client.embeddings.create(model="all-minilm", input=notes)
    client = ollama.Client(switched.url)
    for vectors in (
        [item.embedding for item in reply.data],
        client.embed("all-minilm:latest", notes).embeddings,
        OllamaEmbeddings(model="all-minilm", base_url=switched.url).embed_documents(notes),
    ):
        np.testing.assert_allclose(vectors, expected, atol=1e-6)
    assert reply.truncated_inputs == [*range(2, 36, 3)]
    with pytest.raises(ollama.ResponseError, match="input 2 is longer"):
        client.embed("all-minilm", notes, truncate=False)
    assert len(client.embed("all-minilm", "a", dimensions=8).embeddings[0]) == 8

    question = "Where is the key?"
    best = notes[np.argmax(expected @ client.embeddings("all-minilm", question).embedding)]
    asked = [{"role": "user", "content": f"{best} {question}"}]
    answer = switched.client.chat.completions.create(model="smol", messages=asked, max_tokens=30)
    assert "pot" in answer.choices[0].message.content


def test_a_static_embedding_model(tmp_path):
    words = Tokenizer.from_pretrained(EMBEDDER)
    library = SentenceTransformer(modules=[StaticEmbedding(words, embedding_dim=8)])
    library.save(str(tmp_path))
    texts = ["Lunch is at noon.", "word " * 400]
    found = asyncio.run(Embedder(str(tmp_path), 1, False).embed(texts))
    np.testing.assert_allclose(found.vectors, library.encode(texts))
    assert found.tokens == sum(len(words.encode(text, add_special_tokens=False)) for text in texts)
