"""The PyTorch back end on a GPU, with random weights in Llama 8B and 1B shapes and no download.

It gives the cost of a pass by tokens against memory bandwidth, with CUDA graphs on and off and
transformers beside them, and then whole requests. The speculative figure is synthetic: the 1B
shape really runs as the draft, but its tokens are replaced by ones that are right 79% of the time.
"""

import argparse
import json
import time
from contextlib import contextmanager
from statistics import median

import tokenizers
import torch
import transformers
from counting import Counting

from draftline.backends.model import SequenceInput
from draftline.backends.torch.capabilities import adapt
from draftline.bench import environment
from draftline.runtime import EngineArgs, Runtime
from draftline.spec_decode.drafters.draft_model import ModelDrafter

# hidden size, MLP size, layers, heads, KV heads, vocabulary
SHAPES = {"target": (4096, 14336, 32, 32, 8, 128_256), "draft": (2048, 8192, 16, 32, 8, 128_256)}
TINY = {"target": (256, 512, 4, 4, 2, 2000), "draft": (64, 128, 2, 2, 1, 2000)}


def counting_model(shape, device):
    """Its next token is the last one plus 1, by a margin that no rounding can close."""
    names = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    sizes = dict(zip([*names, "num_key_value_heads", "vocab_size"], shape, strict=True))
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=131_072, eos_token_id=None)
    with torch.device(device), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        embedding = model.get_input_embeddings().weight.normal_(std=100)
        model.lm_head.weight.copy_(embedding.roll(1, 0) / 5000)
    return model.eval()


def seconds_for(work):
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def bandwidth(device, size):
    """Bytes a second: the better of reading, and of copying with both directions counted."""
    source, copy = torch.ones((2, size // 4), device=device)
    trials = [(size, source.sum), (2 * size, lambda: copy.copy_(source))]
    return max(moved / min(seconds_for(work) for _ in range(9)) for moved, work in trials)


@contextmanager
def eagerly(model):
    graphs, model.graphs = model.graphs, None
    yield
    model.graphs = graphs


@torch.inference_mode()
def pass_costs(model, arguments):
    module, device, context = model.network.module, model.network.device, arguments.context
    cache, past = model.new_cache(), transformers.DynamicCache()
    model.forward([SequenceInput.chain(cache, range(context))])
    cache.keep(range(context))
    module(torch.arange(context, device=device)[None], cache=past, logits_to_keep=1)

    def graphs(rows):
        model.forward([SequenceInput.chain(cache, range(rows), range(rows))])
        cache.keep([])

    def eager(rows):
        with eagerly(model):
            graphs(rows)

    def plain_transformers(rows):
        module(torch.arange(rows, device=device)[None], cache=past)
        past.crop(-rows)

    ways = {"graphs_ms": graphs, "eager_ms": eager, "transformers_ms": plain_transformers}
    for rows in sorted({1, *arguments.rows}):
        rounds = [
            {name: seconds_for(lambda w=way, r=rows: w(r)) for name, way in ways.items()}
            for _ in range(1 + arguments.rounds)
        ][1:]
        yield {"rows": rows} | {
            name: 1e3 * median(timings[name] for timings in rounds) for name in ways
        }


def request_rates(runtime, arguments):
    target, prompt, count = (
        runtime.engine.target,
        list(range(arguments.context)),
        arguments.tokens,
    )
    expected = list(range(len(prompt), len(prompt) + count))

    def draftline_rate(speculate):
        runtime.clear_cache()
        (result,) = runtime.generate_batch([prompt], max_tokens=count, speculate=speculate)
        assert result.token_ids == expected
        return result.stats.tokens_per_second

    def eager():
        with eagerly(target):
            return draftline_rate(False)

    def transformers_rate():
        tokens, module = torch.tensor([prompt], device=target.network.device), target.network.module
        options = {"attention_mask": torch.ones_like(tokens), "do_sample": False}
        whole, first = (
            seconds_for(lambda n=n: module.generate(tokens, max_new_tokens=n, **options))
            for n in (count, 1)
        )
        return (count - 1) / (whole - first)

    ways = {
        "plain": lambda: draftline_rate(False),
        "synthetic_speculative": lambda: draftline_rate(True),
    }
    ways |= {"plain_eager": eager, "transformers": transformers_rate}
    rounds = [{name: way() for name, way in ways.items()} for _ in range(4)][1:]
    return {name: median(rates[name] for rates in rounds) for name in ways}


def measure(arguments):
    shapes, device = TINY if arguments.tiny else SHAPES, arguments.device
    limit = bandwidth(device, 1 << (26 if arguments.tiny else 31))
    words = tokenizers.models.WordLevel(
        {str(token): token for token in range(shapes["target"][-1])}, "0"
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    draft = adapt(counting_model(shapes["draft"], device), "draft")
    runtime = Runtime.load(
        EngineArgs(
            model=counting_model(shapes["target"], device),
            tokenizer=tokenizer,
            draft=ModelDrafter("draft", None, Counting(draft, is_draft=True)),
        )
    )
    target, rates = runtime.engine.target, request_rates(runtime, arguments)
    return {
        "format_version": 1,
        "versions": environment.versions(),
        "hardware": environment.hardware(),
        "settings": vars(arguments),
        "loaded": runtime.describe(),
        "bandwidth_gb_per_second": limit / 1e9,
        "plain_share_of_bandwidth": rates["plain"] * target.info.pass_bytes / limit,
        "tokens_per_second": rates,
        "passes": {
            name: list(pass_costs(model, arguments))
            for name, model in (("target", target), ("draft", draft))
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small shapes, to try the script")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--context", type=int, default=200, help="tokens before each pass")
    parser.add_argument("--tokens", type=int, default=256, help="in each whole request")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.device.startswith("cuda") and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no CUDA GPU; to try the script, pass --device cpu --tiny")
    result = measure(arguments)
    if arguments.json:
        return print(json.dumps(result))
    print(
        "bandwidth: {bandwidth_gb_per_second:.0f} GB/s, of which plain decoding reaches "
        "{plain_share_of_bandwidth:.0%}; CUDA graphs: {loaded[cuda_graphs]}".format(**result)
    )
    for name, passes in result["passes"].items():
        print(f"{name:6} rows  graphs, ms  against one row  eager, ms  transformers, ms")
        for timing in passes:
            ratio = timing["graphs_ms"] / passes[0]["graphs_ms"]
            line = "{rows:11} {graphs_ms:11.2f} {0:16.2f} {eager_ms:10.2f} {transformers_ms:17.2f}"
            print(line.format(ratio, **timing))
    for name, rate in (rates := result["tokens_per_second"]).items():
        print(f"{name:22} {rate:8.1f} tokens/s  {rate / rates['plain']:.2f}x")


if __name__ == "__main__":
    main()
