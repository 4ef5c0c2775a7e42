"""What a chat template can show a model, found by trying it on small conversations."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from draftline.errors import UsageError
from draftline.text.chat import ChatTemplate, Message
from draftline.text.conversation import EFFORTS, Function

_TOOLS = [Function("probe_f", "probe_d", {"type": "object", "properties": {}}).as_tool()]
_ID = "probe0001"


class CallStyle(NamedTuple):
    no_content: str | None
    """What stands for an empty message beside calls."""
    arguments_as_text: bool


def _said(role: str, mark: str) -> dict[str, Any]:
    return {"role": role, "content": mark}


class Abilities:
    """In the trials, every text that must reach the prompt begins with `probe_`."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def _shows(self, messages: Sequence[Message], *marks: str, **variables: Any) -> bool:
        try:
            prompt = self._template.render(messages, variables)
        except UsageError:
            return False
        contents = (message["content"] or "" for message in messages)
        return all(mark in prompt for mark in (*contents, *marks))

    def _takes(self, *roles: str) -> bool:
        return self._shows([_said(role, f"probe_{at}") for at, role in enumerate(roles)])

    @cached_property
    def system(self) -> bool:
        return self._takes("system", "user")

    @cached_property
    def later_system(self) -> bool:
        return self._takes("system", "system", "user", "assistant", "system", "user")

    @cached_property
    def repeated_roles(self) -> bool:
        return self._takes("user", "user", "assistant", "assistant", "user")

    @cached_property
    def results(self) -> bool:
        """Whether it shows a tool's result after a call that is written as text. SmolLM3's shows
        it as the user's own words, and the model then does not take it for a result."""
        if not self._takes("user", "assistant", "tool"):
            return False
        earlier = [_said("user", "probe_0"), _said("assistant", "probe_1")]
        endings = (
            self._template.render([*earlier, _said(role, "")], {}) for role in ("tool", "user")
        )
        return len(set(endings)) == 2

    @cached_property
    def tools(self) -> bool:
        return self._shows([_said("user", "probe_0")], "probe_f", tools=_TOOLS)

    @cached_property
    def tools_in_system(self) -> bool:
        system = _said("system", "probe_0") | {"tools": json.dumps(_TOOLS)}
        return self._shows([system, _said("user", "probe_1")], "probe_f")

    @cached_property
    def call_style(self) -> CallStyle | None:
        """None if it does not show calls."""
        styles = (CallStyle(*pair) for pair in product(("", None), (False, True)))
        return next((style for style in styles if self._takes_calls(style, [_ID])), None)

    @cached_property
    def several_calls(self) -> bool:
        return self._takes_calls(self.call_style, [_ID, "probe0002"])

    @cached_property
    def any_call_id(self) -> bool:
        return self._takes_calls(self.call_style, ["call_" + 24 * "0"])

    @cached_property
    def content_beside_calls(self) -> bool:
        return self._takes_calls(self.call_style, [_ID], "probe_c")

    @cached_property
    def efforts(self) -> Mapping[str, str]:
        """For each reasoning effort, the nearest that it takes. It is empty if it reads none."""
        if not self._template.mentions("reasoning_effort"):
            return {}
        named = [effort for effort in EFFORTS if self._names(effort)]
        usual = named if len(named) > 1 else ["low", "medium", "high"]
        taken = [
            name for name in usual if self._shows([_said("user", "probe_0")], reasoning_effort=name)
        ]

        def distance(effort: str, name: str) -> tuple[bool, int]:
            return name == "none" != effort, abs(EFFORTS.index(effort) - EFFORTS.index(name))

        return {
            effort: min((distance(effort, name), name) for name in taken)[1]
            for effort in (EFFORTS if taken else ())
        }

    def _names(self, word: str) -> bool:
        return self._template.mentions(f"'{word}'") or self._template.mentions(f'"{word}"')

    def _takes_calls(self, style: CallStyle | None, ids: Sequence[str], content: str = "") -> bool:
        if style is None:
            return False
        marks, calls = [f"probe_a{at}" for at in range(len(ids))], []
        for call_id, mark in zip(ids, marks, strict=True):
            arguments = json.dumps({"a": mark}) if style.arguments_as_text else {"a": mark}
            function = {"name": "probe_f", "arguments": arguments}
            calls.append({"id": call_id, "type": "function", "function": function})
        made = {"role": "assistant", "content": content or style.no_content, "tool_calls": calls}
        results = (_said("tool", f"probe_r{name}") | {"tool_call_id": name} for name in ids)
        return self._shows([_said("user", "probe_0"), made, *results], *marks, tools=_TOOLS)


class WithoutCalls(Abilities):
    """For a template whose own way to show tools and calls is not to be used."""

    tools = tools_in_system = results = False
    call_style = None
