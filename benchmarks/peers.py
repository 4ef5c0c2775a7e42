"""draftline against llama.cpp's server, Ollama, transformers or any OpenAI-compatible server.

Decoding is greedy. The engines take turns on each prompt, in an order that rotates, from cold
caches. Decode speed is all tokens after each first one, over the time that they took. The
prefill speed is all prompt tokens over the time to the first tokens, and the whole-request speed is
all new tokens over all the time.
"""

import argparse
import functools
import json
import os
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from gguf_export import TYPES, export
from peer_servers import events, llama_server, ollama_server

from draftline import DraftlineError
from draftline.bench import environment
from draftline.prompts.rows import read_prompts
from draftline.runtime import EngineArgs, Runtime
from draftline.sampling.params import SamplingParams

PACKAGES = {"llama": "xllamacpp", "transformers": "transformers"}
ENGINES = [f"{name}{mode}" for name in ("draftline", *PACKAGES) for mode in ("", "+draft")]
ENGINES += ["llama+lookup", "ollama"]
WARM_UP = [{"role": "user", "content": "Hello"}]


@dataclass
class Run:
    output: list  # token ids, or a server's characters
    tokens: int
    first_token_seconds: float
    decode_seconds: float


def timed(pieces):
    """Drains an iterator that gives each piece of an answer, and the count of its tokens so far."""
    output, times, tokens = [], [time.perf_counter()], 0
    for piece, count in pieces:
        output += piece
        tokens = count or tokens
        times.append(time.perf_counter())
    if not tokens:
        sys.exit("error: an engine streamed no answer with a count of tokens")
    return Run(output, tokens, times[1] - times[0], times[-1] - times[1])


class Engines:
    """Each method takes "draft", "lookup" or "", and returns a function from messages to a Run."""

    def __init__(self, arguments, servers):
        self.arguments, self.limit, self.servers = arguments, arguments.max_tokens, servers
        model = self.file(arguments.model, arguments.gguf) if arguments.gguf else arguments.model
        self.runtime = Runtime.load(EngineArgs(model=model, weights=arguments.weights))
        self.threads = self.runtime.describe()["threads"]

    @property
    def target_file(self):
        return self.file(self.arguments.model, self.arguments.gguf or TYPES[self.arguments.weights])

    def file(self, model, file_type):
        return str(export(model, file_type, self.arguments.gguf_folder))

    def encode(self, messages):
        return list(self.runtime.request(messages, SamplingParams()).prompt)

    def draftline(self, drafter):
        def run(messages):
            self.runtime.clear_cache()
            chunks = self.runtime.stream(messages, max_tokens=self.limit, speculate=bool(drafter))
            tokens = (token for chunk in chunks for token in chunk.token_ids)
            return timed(([token], count) for count, token in enumerate(tokens, 1))

        return run

    def llama(self, drafter, length=0):
        method = {"": "", "draft": "DRAFT_SIMPLE", "lookup": "NGRAM_SIMPLE"}[drafter]
        draft = self.file(self.arguments.draft, "Q8_0") if drafter == "draft" else ""
        settings = self.threads, self.arguments.context, method, draft, length
        url = self.servers.enter_context(llama_server(self.target_file, *settings))

        def run(messages):
            body = {"prompt": list(self.encode(messages)), "n_predict": self.limit, "stream": True}
            body |= {"temperature": 0, "cache_prompt": False}
            answer = events(f"{url}/completion", body)
            return timed((event["content"], event["tokens_predicted"]) for event in answer)

        return run

    def ollama(self, drafter):
        url = self.servers.enter_context(ollama_server(self.target_file))
        options = {"temperature": 0, "repeat_penalty": 1, "num_thread": self.threads}
        options["num_ctx"] = self.arguments.context

        def generate(text, limit):
            body = {"model": "peer", "prompt": text, "raw": True}
            body["options"] = options | {"num_predict": limit}
            answer = events(f"{url}/api/generate", body)
            return timed((event["response"], event.get("eval_count")) for event in answer)

        def run(messages):
            generate("0", 1)  # which displaces its cached prompt
            tokenizer = self.runtime.target.checkpoint.tokenizer
            return generate(
                tokenizer.decode(self.encode(messages), skip_special_tokens=False), self.limit
            )

        return run

    @functools.cached_property
    def transformers_models(self):
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(self.threads)
        dtype = getattr(torch, self.arguments.torch_dtype)
        names = self.arguments.model, self.arguments.draft
        return [AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for name in names]

    def transformers(self, drafter):
        import torch

        target, small = self.transformers_models

        class Times(list):
            def put(self, tokens):
                self.append(time.perf_counter())

            def end(self):
                pass

        def run(messages):
            prompt, times = torch.tensor([self.encode(messages)]), Times()
            output = target.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                do_sample=False,
                max_new_tokens=self.limit,
                assistant_model=small if drafter else None,
                streamer=times,  # hears the prompt, then the tokens of each step
            )[0, prompt.shape[1] :].tolist()
            return Run(output, len(output), times[1] - times[0], times[-1] - times[1])

        return run

    def server(self, url):
        key = os.environ.get("PEER_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}

        def pieces(body):
            for event in events(f"{url.rstrip('/')}/chat/completions", body, headers):
                choices, usage = event.get("choices") or (), event.get("usage")
                text = "".join(choice["delta"].get("content") or "" for choice in choices)
                if text or usage:
                    yield text, usage and usage["completion_tokens"]

        def run(messages):
            body = {"model": self.arguments.served_name or self.arguments.model}
            body |= {"messages": messages, "temperature": 0, "max_tokens": self.limit}
            return timed(pieces(body | {"stream": True, "stream_options": {"include_usage": True}}))

        return run


def summarise(name, runs, prompt_tokens):
    own, plain = runs[name], runs.get(name.partition("+")[0])
    decoding = sum(run.decode_seconds for run in own)
    prefill, tokens = sum(run.first_token_seconds for run in own), sum(run.tokens for run in own)
    same = sum(a.output == b.output for a, b in zip(own, plain, strict=True)) if plain else None
    return {
        "decode_tokens_per_second": (tokens - len(own)) / decoding if decoding else 0,
        "prefill_tokens_per_second": prompt_tokens / prefill,
        "whole_request_tokens_per_second": tokens / (prefill + decoding),
        "mean_first_token_seconds": prefill / len(own),
        "tokens": tokens,
        "same_as_its_plain": None if plain is own else same,
    }


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompts", type=Path)
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the other engines'")
    add("--weights", default="stored", choices=TYPES, help="llama.cpp gets the nearest type")
    add("--gguf", metavar="TYPE", help="all but transformers read one file, such as Q4_K_M")
    add("--max-tokens", type=int, default=128)
    add("--engines", nargs="*", choices=ENGINES, default=ENGINES)
    add("--url", action="append", default=[], help="such as http://127.0.0.1:8000/v1")
    add("--served-name", help="the model's name on the servers; PEER_API_KEY holds any key")
    add("--llama-draft-tokens", type=int, nargs="+", default=[3], help="each is an engine")
    add("--context", type=int, default=2048, help="llama.cpp's and Ollama's")
    add("--gguf-folder", type=Path, default=Path("build/gguf"))
    add("--torch-dtype", default="float32", help="assisted generation is a loss in bfloat16")
    add("--json", action="store_true")
    return parser.parse_args()


def main(servers):
    arguments = parse_arguments()
    prompts, engines = read_prompts(arguments.prompts), Engines(arguments, servers)
    runners = {url: engines.server(url) for url in arguments.url}
    lengths = arguments.llama_draft_tokens
    for name in arguments.engines:
        engine, _, drafter = name.partition("+")
        if name == "llama+draft":
            for length in lengths:
                label = f"{name} {length}" if len(lengths) > 1 else name
                runners[label] = engines.llama(drafter, length)
        else:
            runners[name] = getattr(engines, engine)(drafter)
    for run in runners.values():
        run(WARM_UP)
    runs, order, prompt_tokens = {name: [] for name in runners}, list(runners), 0
    for index, prompt in enumerate(prompts, 1):
        content = prompt.content
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        prompt_tokens += len(engines.encode(messages))
        for name in order:
            runs[name].append(runners[name](messages))
        order.append(order.pop(0))
        print(f"prompt {index} of {len(prompts)} done", file=sys.stderr)

    results = {name: summarise(name, runs, prompt_tokens) for name in runs}
    if arguments.json:
        used = [
            package for name, package in PACKAGES.items() if name in " ".join(arguments.engines)
        ]
        record = {"format_version": 1, "settings": vars(arguments), "engines": results}
        record["versions"] = environment.versions() | {
            package: version(package) for package in used
        }
        record["runs"] = {name: list(map(vars, engine_runs)) for name, engine_runs in runs.items()}
        return print(json.dumps(record | {"hardware": environment.hardware()}, default=str))
    print(f"{'tokens/s':20}   decode  prefill  whole requests  first token  same as its plain")
    for name, result in results.items():
        decode, prefill, whole, first, _, same = result.values()
        rates = f"{decode:8.2f} {prefill:8.1f} {whole:15.2f}"
        print(f"{name:20} {rates} {first:10.2f} s  {'' if same is None else same}")


if __name__ == "__main__":
    try:
        with ExitStack() as servers:
            main(servers)
    except ImportError as error:
        sys.exit(f'error: {error}; run `pip install ".[peers]"`, or leave it out of --engines')
    except (DraftlineError, OSError) as error:
        sys.exit(f"error: {error}")
