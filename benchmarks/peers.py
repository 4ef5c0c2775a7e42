"""draftline, llama-cpp-python, transformers and any OpenAI-compatible server, on the same prompts.

Decoding is greedy. The engines take turns on each prompt, in an order that rotates, from cold
caches. Decode speed is all tokens after each first one, over the time that they took. The
prefill speed is all prompt tokens over the time to the first tokens, and the whole-request speed is
all new tokens over all the time.
"""

import argparse
import functools
import itertools
import json
import os
import sys
import time
import urllib.request
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
from gguf_export import TYPES, export

from draftline import DraftlineError
from draftline.bench import environment
from draftline.runtime import EngineArgs, Runtime
from draftline.text.prompts import read_prompts

PACKAGES = {"llama": "llama-cpp-python", "transformers": "transformers"}
ENGINES = [f"{name}{mode}" for name in ("draftline", *PACKAGES) for mode in ("", "+draft")]
ENGINES.append("llama+lookup")


@dataclass
class Run:
    output: object  # token ids, or a server's text
    tokens: int
    first_token_seconds: float
    decode_seconds: float


def timed(tokens, limit, eos_ids):
    """Drains an iterator of token ids."""
    output, times = [], [time.perf_counter()]
    for token in itertools.islice(tokens, limit):
        output.append(int(token))
        times.append(time.perf_counter())
        if token in eos_ids:
            break
    return Run(output, len(output), times[1] - times[0], times[-1] - times[1])


class Engines:
    """Each method takes "draft", "lookup" or "", and returns a function from messages to a Run."""

    def __init__(self, arguments):
        self.arguments, self.limit = arguments, arguments.max_tokens
        model = self.file(arguments.model, arguments.gguf) if arguments.gguf else arguments.model
        self.runtime = Runtime.load(EngineArgs(model=model, weights=arguments.weights))
        self.threads = self.runtime.describe()["threads"]
        self.eos_ids = self.runtime.inputs.eos_tokens.ids((), chat=True)

    def file(self, model, file_type):
        return str(export(model, file_type, self.arguments.gguf_folder))

    def encode(self, messages):
        return self.runtime.inputs.encode_chat(messages, None)

    def draftline(self, drafter):
        def run(messages):
            self.runtime.clear_cache()
            chunks = self.runtime.stream(messages, max_tokens=self.limit, speculate=bool(drafter))
            return timed((token for chunk in chunks for token in chunk.token_ids), self.limit, ())

        return run

    def llama(self, drafter, length=0):
        from llama_cpp import Llama
        from llama_cpp.llama_speculative import LlamaDraftModel, LlamaPromptLookupDecoding

        arguments = self.arguments

        def load(model, file_type, **options):
            options |= {"n_threads": self.threads, "n_threads_batch": self.threads}
            options |= {"n_ctx": arguments.context, "flash_attn": arguments.llama_flash_attention}
            return Llama(self.file(model, file_type), use_mmap=False, verbose=False, **options)

        class Draft(LlamaDraftModel):
            def __call__(self, tokens, /, **_):
                guesses = small.generate(tokens.tolist(), temp=0)
                return np.fromiter(itertools.islice(guesses, length), np.intc)

        small = load(arguments.draft, "Q8_0") if drafter == "draft" else None
        guesser = Draft() if small else LlamaPromptLookupDecoding(3, length)
        drafting = {"draft_model": guesser, "logits_all": True} if drafter else {}
        target = load(arguments.model, arguments.gguf or TYPES[arguments.weights], **drafting)

        def run(messages):
            for model in filter(None, (target, small)):
                model.reset()
            return timed(target.generate(self.encode(messages), temp=0), self.limit, self.eos_ids)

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
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("PEER_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"

        def run(messages):
            body = {"model": self.arguments.served_name or self.arguments.model}
            body |= {"messages": messages, "temperature": 0, "max_tokens": self.limit}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            route = f"{url.rstrip('/')}/chat/completions"
            request = urllib.request.Request(route, json.dumps(body).encode(), headers)
            text, usage, times = "", None, [time.perf_counter()]
            with urllib.request.urlopen(request, timeout=600) as response:
                for line in response:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        event = json.loads(line[5:])
                        usage = event.get("usage") or usage
                        for choice in event.get("choices") or ():
                            piece = choice["delta"].get("content") or ""
                            text += piece
                            if piece or choice.get("finish_reason"):
                                times.append(time.perf_counter())
            if not usage or len(times) < 2:
                raise SystemExit(f"{url} streamed no answer with usage, so it cannot be timed")
            return Run(text, usage["completion_tokens"], times[1] - times[0], times[-1] - times[1])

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
    add("--gguf", metavar="TYPE", help="draftline and llama.cpp read one file, such as Q4_K_M")
    add("--max-tokens", type=int, default=128)
    add("--engines", nargs="*", choices=ENGINES, default=ENGINES)
    add("--url", action="append", default=[], help="such as http://127.0.0.1:8000/v1")
    add("--served-name", help="the model's name on the servers; PEER_API_KEY holds any key")
    add("--llama-draft-tokens", type=int, nargs="+", default=[3], help="each is an engine")
    add("--llama-lookup-tokens", type=int, nargs="+", default=[3])
    add("--llama-flash-attention", action="store_true")
    add("--context", type=int, default=2048, help="llama.cpp's")
    add("--gguf-folder", type=Path, default=Path("build/gguf"))
    add("--torch-dtype", default="float32", help="assisted generation is a loss in bfloat16")
    add("--json", action="store_true")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    prompts, engines = read_prompts(arguments.prompts), Engines(arguments)
    runners = {url: engines.server(url) for url in arguments.url}
    lengths = {"draft": arguments.llama_draft_tokens, "lookup": arguments.llama_lookup_tokens}
    for name in arguments.engines:
        engine, _, drafter = name.partition("+")
        if engine == "llama" and drafter:
            for length in lengths[drafter]:
                label = f"{name} {length}" if len(lengths[drafter]) > 1 else name
                runners[label] = engines.llama(drafter, length)
        else:
            runners[name] = getattr(engines, engine)(drafter)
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
        main()
    except ImportError as error:
        sys.exit(f'error: {error}; run `pip install ".[peers]"`, or leave it out of --engines')
    except (DraftlineError, OSError) as error:
        sys.exit(f"error: {error}")
