"""Takes the usual flags of llama.cpp and vLLM, or names our equivalent."""

import re
from collections import deque
from collections.abc import Mapping, Sequence

from draftline.errors import UsageError


def _by_flag(table: Mapping[str, str]) -> dict[str, str]:
    return {flag: value for flags, value in table.items() for flag in flags.split()}


_RENAMED = _by_flag(
    {
        "-c --ctx-size --max-model-len": "--max-context",
        "-a --alias --served-model-name": "--served-name",
        "-hf -hfr --hf-repo": "--model",
        "-md --model-draft -hfd --hf-repo-draft": "--draft",
        "-n --n-predict --predict": "--max-tokens",
        "-t": "--threads",
        "-s": "--seed",
        "-sys --system-prompt": "--system",
        "--temp": "--temperature",
        "--repeat-penalty": "--repetition-penalty",
        "--chat-template-file": "--chat-template",
        "-j --json-schema": "--response-format",
    }
)
_UNSET = {"--max-context": ("0", "-1"), "--max-tokens": ("-1",), "--seed": ("-1",)}
_ALWAYS_ON = {"--jinja", "-cb", "--cont-batching", "--metrics"}
_ALWAYS_ON |= {"--enable-auto-tool-choice", "--enable-prefix-caching", "--enable-chunked-prefill"}
_REMEDIES = _by_flag(
    {
        "-ngl --n-gpu-layers --gpu-layers": "GGUF runs on the CPU, and others take --device",
        "--gpu-memory-utilization": "use --kv-memory, with a size such as 4GB",
        "-tp --tensor-parallel-size -dp --data-parallel-size": "use --replicas for whole copies",
        "-np --parallel --max-num-seqs": "requests are batched already; --max-queue limits them",
        "--speculative-config --speculative-model": "use --draft, or leave the choice to us",
        "--draft-max --draft-n --num-speculative-tokens": "use --draft-tokens, or leave it out",
        "-q --quantization": "use --weights, or name a GGUF file",
        "--embedding --embeddings": "use --embedding-model ID",
        "-hff --hf-file": "use --model REPO:FILE",
        "-p --prompt": "give the prompt to `draftline generate` as its argument",
        "--grammar-file": "give the grammar's text with --grammar",
        "--tool-call-parser --reasoning-parser": "leave it out: the chat template tells the syntax",
        "-fa --flash-attn -b --batch-size -ub --ubatch-size --mlock --no-mmap": "leave it out",
    }
)


def with_our_flags(arguments: Sequence[str], takes_value: Mapping[str, bool]) -> list[str]:
    """`takes_value` has every flag of the command."""
    ours, rest = list[str](), deque(arguments)
    while rest:
        argument = rest.popleft()
        flag, equals, value = argument.partition("=")
        if argument == "--":
            return [*ours, argument, *rest]
        if flag in takes_value:
            needs_next = takes_value[flag] and not equals
            ours += [argument, rest.popleft()] if needs_next and rest else [argument]
        elif (name := _RENAMED.get(flag, "")) in takes_value:
            if not equals and not (value := rest.popleft() if rest else ""):
                raise UsageError(f"{flag} needs a value; see {name} in --help")
            if argument == "--served-model-name" and rest and not rest[0].startswith("-"):
                raise UsageError(f"{flag} takes one name here, and a model goes before it")
            if flag == "--max-model-len" and re.fullmatch(r"\d{1,6}[kK]", value):
                value = str(int(value[:-1]) * (1000 if value.endswith("k") else 1024))
            if value not in _UNSET.get(name, ()):
                is_repository = "-hf" in flag and not value.startswith("hf.co/")
                ours.append(f"{name}={'hf.co/' * is_repository}{value}")
        elif flag in _REMEDIES:
            raise UsageError(f"there is no {flag} here; {_REMEDIES[flag]}")
        elif flag not in _ALWAYS_ON:
            ours.append(argument)
    return ours
