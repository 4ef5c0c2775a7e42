"""The grammar for an answer in a chat format: any reasoning, and then calls or content."""

from collections.abc import Callable, Sequence

from draftline.errors import UsageError
from draftline.sampling.grammar import json_rule
from draftline.text.chat_prompt import ChatPrompt
from draftline.text.conversation import Conversation, Function
from draftline.text.formats.registry import ChatFormat
from draftline.text.formats.rules import ANY_TEXT, Rules, either, literal
from draftline.text.formats.syntax import CallSyntax

_NOT_AN_OBJECT = r"/\s*([^{\s](.|\n)*)?/"
_ANNOTATIONS = ("format ", "contentSchema")  # which no validator need check


def chat_grammar(
    format: ChatFormat,
    prompt: ChatPrompt,
    conversation: Conversation,
    content: Callable[[Rules], str] | None,
    functions: Sequence[Function],
) -> str:
    """`content` gives the rule for an answer that is no call, which otherwise is free. `functions`
    are those that may be called."""
    rules, reasoning, syntax = Rules(json_rule), format.reasoning, format.calls
    is_forced = conversation.tool_choice == "required"
    answers = [f"{literal(reasoning.before_content)} {content(rules)}"] if content else []
    if functions:
        # A model that knows no syntax does not know when to stop calling, either.
        several = not conversation.has_one_call and (format.has_own_calls or not is_forced)
        call = rules.add(either(_call_rule(syntax, function, rules) for function in functions))
        body = rules.add(syntax.block_rule(call, several))
        if is_forced or content:
            answers = [*([] if is_forced else answers), _only_calls(syntax, body, several)]
        else:
            answers = [_text_with_calls(syntax, body, rules)]
    answer = rules.add(either(answers))
    if not prompt.may_reason:
        return rules.grammar(answer)
    thought = rules.until(reasoning.closer) + ("" if reasoning.before_content else r' "\n"? "\n"?')
    if prompt.state == "reasoning":
        return rules.grammar(f"{thought} {answer}")
    if not content and not is_forced:  # reasoning is then text, and a call within it is held too
        return rules.grammar(answer)
    return rules.grammar(f"({literal(reasoning.opener)} {thought})? {answer}")


def refuse_unenforced(what: str, rules: Rules) -> None:
    """For a strict schema whose rules were the last to be made."""
    if names := sorted(name for name in rules.unenforced if not name.startswith(_ANNOTATIONS)):
        raise UsageError(
            f"{what} is strict, but its schema cannot be enforced for: {', '.join(names):.300}; "
            "take that out, or leave out strict"
        )


def _call_rule(syntax: CallSyntax, function: Function, rules: Rules) -> str:
    rules.unenforced.clear()
    try:
        rule = syntax.call_rule(function, rules)
    except RecursionError:
        raise UsageError(f"the schema of {function.name} nests too deeply; simplify it") from None
    if function.strict:
        function.accepts({})  # so that a schema that is not valid is refused now
        refuse_unenforced(f"the tool {function.name}", rules)
    return rule


def _only_calls(syntax: CallSyntax, body: str, several: bool) -> str:
    opener = literal(syntax.openers[0])
    block = f"{opener}{'?' if syntax.bare else ''} {body}"
    repeats = several and syntax.separator is not None
    more = f"({literal(syntax.separator or '')} {block})*" if repeats else ""
    return f"{literal(syntax.around[0])} {block} {more} {literal(syntax.around[1])}"


def _text_with_calls(syntax: CallSyntax, body: str, rules: Rules) -> str:
    """Whatever the parser would take for the start of a call is followed by one."""
    text = _NOT_AN_OBJECT if syntax.bare else ANY_TEXT
    opened = rules.add(f"{text} {either(map(literal, syntax.openers))}", "[lazy]")
    if syntax.closer:
        return f"({opened} {body})* {rules.add(text)}"
    # With no closer, text after a call would leave its end in doubt.
    more = "" if syntax.separator is None else f"({literal(syntax.openers[0])} {body})*"
    bare = [rf"/\s+/? {body}"] if syntax.bare else []
    return either([f"{opened} {body} {more}", rules.add(text), *bare])
