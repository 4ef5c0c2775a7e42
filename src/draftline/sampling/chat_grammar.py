"""The grammar for an answer in a chat format: any reasoning, and then calls or content."""

from collections.abc import Callable, Sequence
from functools import partial

from draftline.sampling.grammar import json_rule
from draftline.text.chat_prompt import ChatPrompt
from draftline.text.conversation import Conversation, Function
from draftline.text.formats.registry import ChatFormat
from draftline.text.formats.rules import ANY_TEXT, Rules, literal


def chat_grammar(
    format: ChatFormat,
    prompt: ChatPrompt,
    conversation: Conversation,
    content: Callable[[Rules], str] | None,
    functions: Sequence[Function],
    *,
    warns: bool = True,
) -> str:
    """`content` gives the rule for an answer that is no call, which otherwise is free. `functions`
    are those that may be called."""
    rules, reasoning = Rules(partial(json_rule, warns=warns), warns=warns), format.reasoning
    answers = [f"{literal(reasoning.before_content)} {content(rules)}"] if content else []
    if functions:
        # A model that knows no syntax does not know when to stop calling, either.
        is_forced = conversation.tool_choice == "required"
        several = not conversation.has_one_call and (format.has_own_calls or not is_forced)
        syntax = format.calls
        each_call = (syntax.rule(function.name, function.schema, rules) for function in functions)
        call = rules.add(" | ".join(map(rules.add, each_call)))
        body = rules.add(f"{syntax.block_rule(call, several)} {literal(syntax.closer)}")
        block = body if syntax.bare else f"{literal(syntax.openers[0])} {body}"
        more = f" ({literal(syntax.separator)} {block})*" if several and syntax.repeats else ""
        calls = f"{literal(syntax.around[0])} {block}{more} {literal(syntax.around[1])}"
        if conversation.tool_choice == "required":
            answers = [calls]
        elif content:
            answers.append(calls)
        elif syntax.bare:
            answers = [calls, rules.add(r"/[^{](.|\n)*/")]
        else:
            answers = [f"({rules.until(syntax.openers[0])} {body})* {rules.add(ANY_TEXT)}"]
    answer = rules.add(" | ".join(answers))
    if not prompt.may_reason:
        return rules.grammar(answer)
    thought = rules.until(reasoning.closer) + ("" if reasoning.before_content else r' "\n"? "\n"?')
    if prompt.state == "reasoning":
        return rules.grammar(f"{thought} {answer}")
    is_free = not content and conversation.tool_choice != "required"
    if is_free:  # then reasoning is text like any other, and a call within it is held too
        return rules.grammar(answer)
    return rules.grammar(f"({literal(reasoning.opener)} {thought})? {answer}")
