"""A model that says what it is told to, under any chat template."""

from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
from fastapi.testclient import TestClient
from tokenizers import Tokenizer

from draftline import LLM, Pick
from draftline.backends.model import COMMITTED, Output
from draftline.server.app import Settings, create_app
from draftline.server.catalogue import Catalogue
from draftline.server.service import LocalService
from draftline.spec_decode.planner.policy import FixedChain
from draftline.spec_decode.registry import load_drafters
from support.simulation import ListCache
from support.tiny import EOS, write_model


class ScriptedModel:
    kv_bytes = 0

    def __init__(self, info):
        self.info, self.script, self.start = replace(info, kv_bytes_per_token=0), [EOS], None

    def free_memory(self):
        return 1 << 30

    def new_cache(self):
        return ListCache()

    def token_at(self, position):
        return self.script[min(position - self.start, len(self.script) - 1)]

    def forward(self, batch, hidden_layers=()):
        ((seq,), cache) = batch, batch[0].cache
        for token, parent in zip(seq.tokens, seq.parents, strict=True):
            cache.paths.append([*([] if parent == COMMITTED else cache.paths[parent]), token])
        logits = np.zeros((len(seq.logits_indices), self.info.vocab_size), np.float32)
        for row, index in zip(logits, seq.logits_indices, strict=True):
            position = cache.length + len(cache.paths[index])
            if self.start is None:
                self.start, self.prompt = position, cache.tokens + cache.paths[index]
            row[self.token_at(position)] = 50
        return [Output(logits, np.empty((0, 0, 0), np.float32))]


class _ScriptDrafter:
    def __init__(self, model):
        self.model = model

    def start(self, context):
        self.length = len(context.prompt)
        return self

    def commit(self, tokens):
        self.length += len(tokens)

    def propose(self, paths):
        return [[Pick(self.model.token_at(self.length + len(path)), 1)] for path in paths]


class Scripted:
    """`llm` gives what `say` was last given, unless a grammar forbids it. `special` are tokens."""

    def __init__(self, folder, template, special=(), **arguments):
        write_model(folder, vocab_size=300, eos_token_id=EOS, max_position_embeddings=20_000)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(sorted(filter(None, special)))
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        self.llm = LLM(folder, draft=None, **arguments)
        self._real = self.llm._runtime
        self.inputs, self.model = self._real.inputs, ScriptedModel(self._real.target.model.info)
        self.draft(0)

    def draft(self, length, *, knows_the_script=True):
        drafts = [_ScriptDrafter(self.model)] * knows_the_script
        drafters = load_drafters(drafts, self._real.target)
        self.llm._runtime = self._real.with_drafters(drafters, FixedChain(length), model=self.model)

    def say(self, text):
        self.model.script, self.model.start = [*self.inputs.tokenizer.encode(text), EOS], None

    def chat(self, text, messages, **options):
        self.say(text)
        return self.llm.chat(messages, max_tokens=600, **options)

    @contextmanager
    def client(self, **settings):
        with closing(LocalService(self.llm._runtime)) as service:
            app = create_app(
                service,
                Settings(
                    **{"catalogue": Catalogue({"any": "any"}), "api_keys": (), "max_queue": 8}
                    | settings
                ),
            )
            with TestClient(app) as client:
                yield client
