"""The decode speed-up over a task with two tools. Each turn runs plainly and then with drafts."""

import argparse

from draftline import LLM

QUESTIONS = ["Which city does the user Ana live in?", "What is the weather there now?"]
FUNCTIONS = {
    "get_city": ("user", "Find the city where a user lives.", "Lisbon"),
    "get_weather": ("city", "Get the current weather in a city.", "17 degrees and sunny"),
}
MAX_TURNS = 4  # for each question


def tool(name, argument, description):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    function = {"name": name, "description": description}
    return {
        "type": "function",
        "function": function | {"parameters": parameters | {"required": [argument]}},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--effort", default="none")
    parser.add_argument("--max-tokens", type=int, default=256)
    arguments = parser.parse_args()
    llm, messages, seconds, tokens = LLM(arguments.model), [], {False: 0.0, True: 0.0}, 0
    options = {"reasoning_effort": arguments.effort, "max_tokens": arguments.max_tokens}
    options["tools"] = [tool(name, *entry[:2]) for name, entry in FUNCTIONS.items()]
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        for _ in range(MAX_TURNS):
            plain, result = (llm.chat(messages, speculate=flag, **options) for flag in seconds)
            assert plain == result
            seconds[False] += plain.stats.decode_seconds
            seconds[True] += result.stats.decode_seconds
            tokens += result.stats.decoded_tokens
            print(result.tool_calls or repr(result.content), flush=True)
            messages.append(result.message)
            for call in result.tool_calls:
                answer = FUNCTIONS[call.name][2]
                messages.append({"role": "tool", "content": answer, "tool_call_id": call.id})
            if not result.tool_calls:
                break
    print(f"{tokens} tokens, decoded at {seconds[False] / seconds[True]:.2f}x plain speed")


if __name__ == "__main__":
    main()
