"""A family's syntax for tool calls. One definition gives its rendering, reader and grammar."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftline.text.conversation import Function
from draftline.text.formats.forms import Form, JsonCall
from draftline.text.formats.reader import Call, MalformedError, Reader, Reading
from draftline.text.formats.rules import Rules, literal


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """A block is an opener, one call or a list of them, and the closer."""

    name: str
    openers: tuple[str, ...]
    """The first is the usual one."""
    call: tuple[Form, ...]
    closer: str = ""
    needs_closer: bool = False
    """If not, an answer may end just before it, since a call's own end shows that it is whole."""
    list_form: tuple[str, str, str] | None = None
    """If a block is a list: what stands before its calls, between them, and after them."""
    separator: str | None = ""
    """Between blocks, or None if an answer has only one."""
    around: tuple[str, str] = ("", "")
    """Before the first block, and after the last."""
    markers: tuple[str, ...] = ()
    """Any others that may be special tokens."""
    ignored: tuple[str, ...] = ()
    """Markup outside blocks, which is no part of the content."""
    ends: tuple[str, ...] = ()
    """Tokens that end an answer that has calls."""
    bare: bool = False
    """An answer that begins with `{` is a block, and no opener is written."""
    lapses_into_json: bool = False
    """Whether its models sometimes write a call as a JSON object instead."""

    def write(self, calls: Sequence[Call]) -> str:
        bodies = ["".join(form.write(call) for form in self.call) for call in calls]
        if self.list_form:
            before, between, after = self.list_form
            bodies = [before + between.join(bodies) + after]
        opener = "" if self.bare else self.openers[0]
        blocks = (opener + body + self.closer for body in bodies)
        return (self.separator or "").join(blocks).join(self.around)

    def read_block(self, reader: Reader) -> Reading[None]:
        """Reads what follows an opener. The last call ends only with its block, since an unescaped
        quote could otherwise pass off half of an argument as the whole."""
        before, between, after = self.list_form or ("", "", "")
        is_listed = not before or (yield from reader.accept(before))
        while True:
            yield from reader.spaces()
            is_json = self.lapses_into_json and (yield from reader.is_at("{"))
            for form in (JsonCall(),) if is_json else self.call:
                yield from form.read(reader)
            if not between or not (yield from self._has_next(reader, between.strip())):
                break
            reader.end_call()
        yield from reader.expect(after if is_listed else "")
        yield from reader.spaces()
        if self.closer:
            yield from reader.expect(self.closer if reader.text or self.needs_closer else "")
        elif reader.text and not (yield from reader.is_at(*self.openers, *self.ignored)):
            raise MalformedError
        reader.end_call()

    def _has_next(self, reader: Reader, between: str) -> Reading[bool]:
        """Bare calls may also follow one another with nothing between, or end with a separator."""
        is_separated = yield from reader.accept(between)
        yield from reader.spaces()
        return (yield from reader.is_at("{")) if self.bare else is_separated

    def call_rule(self, function: Function, rules: Rules) -> str:
        return rules.add(" ".join(form.rule(function, rules) for form in self.call))

    def block_rule(self, call: str, several: bool) -> str:
        """What follows an opener, from the rule for one call."""
        before, between, after = self.list_form or ("", "", "")
        more = f"({literal(between)} {call})*" if between and several else ""
        return f"{literal(before)} {call} {more} {literal(after + self.closer)}"
