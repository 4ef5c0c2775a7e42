"""An agent's session with a tiny model of a real architecture, under that model's real template.

The model computes, and its caches are real. Only its logits are replaced, to say what is scripted.
"""

import re
from contextlib import closing

import numpy as np
from fastapi.testclient import TestClient
from tokenizers import Tokenizer

from draftline import LLM
from draftline.backends.model import Output
from draftline.server.app import Settings, create_app
from draftline.server.catalogue import Catalogue
from draftline.server.service import LocalService
from draftline.text.conversation import Conversation
from draftline.text.formats.reader import Call
from support.families import CASES
from support.serving import eventually
from support.templates import source_of
from support.tiny import EOS, write_family

MODELS = {
    "qwen3.5": "qwen3_5_think",
    "gemma4": "gemma4",
    "gpt-oss": "gptoss",
    "smollm3": "smollm3",
}
PATH = {"type": "object", "properties": {"path": {"type": "string", "description": "A file"}}}
TOOLS = [
    {"type": "function", "function": {"name": "read", "description": "Reads", "parameters": PATH}}
]
_CONTROL_TOKEN = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|</?(?:think|tool_call|tool_response)>")


class _Forced:
    def __init__(self, model):
        self._model, self.script, self.start, self.prefilled = model, [EOS], None, 0

    def __getattr__(self, name):
        return getattr(self._model, name)

    def forward(self, batch, hidden_layers=()):
        (seq,), (output,) = batch, self._model.forward(batch, hidden_layers)
        logits = np.zeros_like(output.logits)
        self.prefilled += len(seq.tokens) - len(logits)
        if len(logits):
            end = seq.cache.length + len(seq.tokens)
            self.start = self.start or end
            logits[0, self.script[end - self.start]] = 50
        return [Output(logits, output.hidden)]


class Agent:
    """A client of the chat route. `sends_reasoning` is "always", "never" or "within a task"."""

    def __init__(self, folder, family, template, sends_reasoning="always", **arguments):
        source = source_of(template)
        sizes = {"vocab_size": 300, "eos_token_id": EOS, "max_position_embeddings": 40_000}
        write_family(folder, CASES[family] | sizes)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(sorted({*_CONTROL_TOKEN.findall(source)}))
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
        real = LLM(folder, draft=None, thinking=True, threads=1, **arguments)._runtime
        self.model, self._sends_reasoning = _Forced(real.target.model), sends_reasoning
        self.runtime = real.with_drafters([], model=self.model)
        self.messages = [{"role": "system", "content": "You mend programs. " * 10}]

    def __enter__(self):
        self._service = LocalService(self.runtime)
        self.client = TestClient(
            create_app(self._service, Settings(Catalogue({"any": "any"}), (), 8))
        ).__enter__()
        return self

    def __exit__(self, *failure):
        with closing(self._service):
            self.client.__exit__(*failure)

    def session(self, tasks, steps):
        """Yields, for each request, the tokens of its new message, its prompt and its cache."""
        for task in range(tasks):
            new = {"role": "user", "content": f"Task {task}: find the fault. " * 2}
            for step in range(steps):
                call = Call("read", {"path": f"src/part_{task}/{'deep/' * 15}{step}.py"})
                usage = self.ask(new, f"Step {step}. " * 12, call if step + 1 < steps else None)
                cached = usage["prompt_tokens_details"]["cached_tokens"]
                yield len(new["content"]), usage["prompt_tokens"], cached
                eventually(lambda: not self.runtime.idle_prefill.guesses)  # the client's pause
                for made in self.messages[-1].get("tool_calls", ()):
                    text = f"line {step} of the file; " * 4
                    new = {"role": "tool", "content": text, "tool_call_id": made["id"]}

    def ask(self, message, thought, call=None):
        if message["role"] == "user" and self._sends_reasoning == "within a task":
            for earlier in self.messages:
                earlier.pop("reasoning_content", None)
        self.messages.append(message)
        self._script(thought, call)
        body = {"messages": self.messages, "tools": TOOLS, "temperature": 0, "speculate": False}
        reply = self.client.post("/v1/chat/completions", json=body).json()
        answer = reply["choices"][0]["message"]
        assert answer["reasoning_content"].strip() == thought.strip()
        assert bool(answer.get("tool_calls")) == bool(call), reply
        if self._sends_reasoning == "never":
            del answer["reasoning_content"]
        self.messages.append(answer)
        return reply["usage"]

    def _script(self, thought, call):
        inputs = self.runtime.inputs
        format = inputs.prompts.format
        prompt = inputs.prompts.build(Conversation.of(self.messages, {"tools": TOOLS}))
        gap = "" if format.reasoning.before_content else "\n"  # gpt-oss writes none
        text = "" if prompt.state == "reasoning" else format.reasoning.opener + gap
        text += thought.strip() + gap + format.reasoning.closer
        text += "\n\n" if format.reasoning.closer == "</think>" else ""
        text += (
            format.calls.write([call]) if call else format.reasoning.before_content + "Done. " * 20
        )
        self.model.script, self.model.start = [*inputs.tokenizer.encode(text), EOS], None
