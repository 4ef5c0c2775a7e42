"""Turns the body of a chat or a completion into a conversation, and the form of its answer."""

from itertools import islice, takewhile

from draftline.server.api import openai_schema as schema
from draftline.server.api.adapter import (
    Json,
    check_arguments,
    check_schemas,
    refuse_media,
)
from draftline.server.api.schema import media_in
from draftline.server.errors import ApiError
from draftline.text.conversation import Conversation, Function


def conversation_of(body: schema.Messages) -> Conversation:
    choice, variables = body.tool_choice, dict(body.chat_template_kwargs)
    check_schemas([tool.function.parameters for tool in body.tools])
    check_arguments(
        call["function"]["arguments"]
        for message in body.messages
        for call in _earlier_calls(message)
    )
    latest = takewhile(lambda message: message.role != "assistant", reversed(body.messages))
    for message in islice((message for message in latest if message.role == "user"), 1):
        refuse_media(media_in(message.content), "messages")
    if not body.add_generation_prompt:
        variables["add_generation_prompt"] = False
    if body.continue_final_message:
        variables["continue_final_message"] = True
    return Conversation(
        messages=list(map(_message, body.messages)),
        functions=[Function(**tool.function.model_dump()) for tool in body.tools],
        tool_choice="required" if isinstance(choice, schema.Tool) else choice,
        required_function=choice.function.name if isinstance(choice, schema.Tool) else None,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning_effort,
        template_variables=variables,
    )


def _message(message: schema.Message) -> Json:
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    more = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    if reasoning := message.reasoning_content or message.reasoning:
        more["reasoning_content"] = reasoning
    if calls := _earlier_calls(message):
        more["tool_calls"] = calls
    return {"role": role, "content": schema.text_of(message.content) or message.refusal} | more


def _earlier_calls(message: schema.Message) -> list[Json]:
    """Those to custom tools, and in the form from before `tool_calls`, are among them."""
    calls = [(call.id, call.custom or call.function) for call in message.tool_calls]
    calls += [("", message.function_call)] if message.function_call else []

    def function(called: schema.Called) -> Json:
        arguments = called.arguments if called.input is None else {"input": called.input}
        return {"name": called.name, "arguments": arguments}

    return [{"id": own, "type": "function", "function": function(called)} for own, called in calls]


def structure_of(body: schema.Generation) -> Json:
    """The options that fix an answer's form, however they are spelled."""
    given = body.structured_outputs
    schemas = [
        given.json_schema,
        body.guided_json,
        body.json_schema,
        {"type": "object"} if given.json_object else None,
    ]
    formats = [
        {"type": "json_schema", "json_schema": {"schema": entry}}
        for entry in schemas
        if entry is not None
    ]
    if body.response_format not in (None, {"type": "text"}):
        formats.append(body.response_format or {})
    regexes = [regex for regex in (given.regex, body.guided_regex) if regex is not None]
    choices = [*filter(None, (given.choice, body.guided_choice))]
    grammars = [*filter(None, (given.grammar, body.guided_grammar, body.grammar))]
    if len(formats) + len(regexes) + len(choices) + len(grammars) > 1:
        message = "several fields fix the answer's form; give only one"
        raise ApiError(400, message, "structured_outputs")
    tools = body.tools if isinstance(body, schema.Chat) else ()
    check_schemas([formats, *(tool.function.parameters for tool in tools)])
    found: Json = {"response_format": formats, "regex": regexes, "choices": choices}
    found["grammar"] = grammars
    return {name: values[0] for name, values in found.items() if values}
