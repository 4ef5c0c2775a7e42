"""Several models in one server."""

import asyncio
import json
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict

import psutil
import pytest
from support.gguf_files import convert
from support.ollama import add_name, manifest_of
from support.serving import Server, eventually
from support.tiny import write_model

from draftline import LLM
from draftline.runtime import EngineArgs
from draftline.server.catalogue import Entry
from draftline.server.events import Finished, ServiceRequest, TextPrompts
from draftline.server.model_pool import ModelPool

LARGE = {"hidden_size": 384, "intermediate_size": 2048}  # 23 MB


def call(server, path, body=None):
    with urllib.request.urlopen(
        f"{server.url}/api/{path}", body and json.dumps(body).encode()
    ) as reply:
        return json.load(reply)


def loaded(server):
    return [model["name"] for model in call(server, "ps")["models"]]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return [write_model(tmp_path_factory.mktemp("large"), seed=seed, **LARGE) for seed in (1, 2)]


def test_200_alternating_requests_with_room_for_one(pair):
    solo = [LLM(model, draft=None) for model in pair]
    with Server(pair[0], "-m", pair[1], "--alias=0", "--alias=1", "--memory-budget=45MB") as server:

        def answer(number):
            options = {"max_tokens": 8, "temperature": 1, "seed": number}
            reply = server.client.completions.create(model=str(number % 2), prompt="a", **options)
            assert len(loaded(server)) <= 1
            return reply.choices[0].text == solo[number % 2].generate("a", **options).text

        sizes = []
        with ThreadPoolExecutor(4) as clients:
            for numbers in (range(40), range(40, 200)):
                assert all(clients.map(answer, numbers))
                sizes.append(psutil.Process(server.process.pid).memory_info().rss)
        assert server.log.count("unloaded") > 20
    assert sizes[1] - sizes[0] < 20e6  # less than one model


def test_a_store_that_changes_and_keep_alive(tmp_path, target):
    def create(name, **layers):
        place = f"manifests/registry.ollama.ai/library/{name}/latest"
        add_name(tmp_path, place, manifest_of(tmp_path, file, **layers))

    def tokens(name, **fields):
        body = {"model": name, "prompt": "a", "stream": False, "options": {"num_predict": 1}}
        return call(server, "generate", body | fields)["prompt_eval_count"]

    file = convert(target, tmp_path / "model.gguf")
    create("one")
    with Server(None, "--ollama", env={"OLLAMA_MODELS": str(tmp_path)}) as server:
        assert loaded(server) == []
        bare = tokens("one")
        create("two", system="abc")
        assert tokens("Two:latest", keep_alive="200ms") > bare
        eventually(lambda: loaded(server) == ["one:latest"])
        call(server, "chat", {"model": "one", "keep_alive": 0})
        assert loaded(server) == [] and tokens("one", keep_alive=-1) == tokens("one") == bare
        assert call(server, "ps")["models"][0]["expires_at"] > "2200"
        create("one", system="abc")
        assert tokens("one") > bare
        create("broken", adapter="x")
        with pytest.raises(urllib.error.HTTPError) as caught:
            tokens("broken")
        assert caught.value.status == 400 and "adapter" in caught.value.read().decode()
        assert tokens("two") and len(call(server, "tags")["models"]) == 3


async def finishes(pool, model):
    request = ServiceRequest(
        input=TextPrompts(prompts=["a"]), options={"max_tokens": 2}, model=Entry("any", str(model))
    )
    return isinstance([event async for event in pool.answer(request)][-1], Finished)


def test_models_share_a_draft_and_threads_and_a_load_stalls_no_other(pair, draft, monkeypatch):
    pool = ModelPool(asdict(EngineArgs(None, draft=str(draft), draft_weights="f32")), None, 300)
    may_load, load = threading.Event(), pool._service_for

    async def run():
        assert await finishes(pool, pair[0])
        before, threads = pool._shared.weight_bytes(), pool._shared.pool
        monkeypatch.setattr(pool, "_service_for", lambda each: may_load.wait(60) and load(each))
        second = asyncio.create_task(finishes(pool, pair[1]))
        assert await finishes(pool, pair[0]) and not second.done()
        may_load.set()
        assert await second and pool._shared.pool is threads
        drafts = [each.service._scheduler._engine.drafters[0].model for each in pool.loaded()]
        assert drafts[0].matrices == drafts[1].matrices and drafts[1].info.own_bytes == 0
        assert pool._shared.weight_bytes() == 2 * before - drafts[0].info.own_bytes

    with closing(pool):
        asyncio.run(run())
    assert pool._shared.weight_bytes() == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ollama --lora=x", "--lora is for one model"),
        ("a b --alias=c", "--served-name of its own"),
        ("a --served-model-name b c", "takes one name"),
        ("--memory-budget=1GB", "--kv-memory"),
        ("--ollama --keep-alive=soon", "--keep-alive"),
        ("./gone ./too", "no folder"),
        ("--top-p=7", "top_p"),
        ("-ngl 99", "--device"),
        ("--gpu-memory-utilization=0.9", "--kv-memory"),
    ],
)
def test_bad_flags(command, flags, cause):
    status, _, errors = command("serve", "--port=0", *flags.split())
    assert status and cause in errors
