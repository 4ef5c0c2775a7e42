"""Our own chat templates, for Ollama's models that have only a Go template or a renderer."""

import json
from importlib.resources import files

from draftline.checkpoint.config import Config

_ALTERNATING = (
    "{% for message in messages %}{% if not loop.changed(message.role) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
)


def _turns(opening: str, **roles: tuple[str, str]) -> str:
    """A template that puts each message between its role's two strings. Prompts get any other role,
    and tools, by the rewriting that all templates have."""
    return (
        f"{{% set roles = {json.dumps(roles)} %}}"
        "{% for message in messages %}"
        "{% if message.role not in roles %}{{ raise_exception('a role is unknown') }}{% endif %}"
        "{{ roles[message.role][0] + message.content + roles[message.role][1] }}"
        "{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {json.dumps(opening)} }}}}{{% endif %}}"
    )


def _headed(header: str, ending: str) -> str:
    roles = {role: (header.format(role), ending) for role in ("system", "user", "assistant")}
    return _turns(header.format("assistant"), **roles)


def _file(name: str) -> str:
    return (files(__package__) / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def _qwen(*, has_xml_calls: bool, thinks: bool, opens_thought: bool) -> str:
    """A chat format is known by the words in its template, so unused ones must stay out."""
    as_json = '{{ {"name": call.name, "arguments": call.arguments} | tojson }}'
    as_xml = (
        "<function={{ call.name }}>\n{% for name, value in call.arguments | items %}"
        "<parameter={{ name }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n"
        "{% endfor %}</function>"
    )
    thought = "<think>\n{{ text | trim }}\n</think>\n\n"
    return (
        f"{{% macro spell(call) %}}{as_xml if has_xml_calls else as_json}{{% endmacro %}}"
        f"{{% macro thought(text) %}}{thought * thinks}{{% endmacro %}}"
        f"{{% set opening %}}{thought[:8] * opens_thought}{{% endset %}}{_file('qwen')}"
    )


def stand_in_for(go_template: str, config: Config) -> str | None:
    """`go_template` may be the name of a renderer instead."""

    def has(*words: str) -> bool:
        return any(word in go_template for word in words)

    if has("gemma4", "<|turn>"):
        # The larger sizes, which have no per-layer embeddings, were trained on empty thoughts.
        is_large = not config.get("hidden_size_per_layer_input")
        return f"{{% set has_empty_thought = {is_large} %}}{_file('gemma4')}"
    if has("<|channel|>"):
        return _file("harmony")
    if has("[ARGS]", "ministral"):
        return _file("mistral")
    if has("<start_of_turn>"):
        user, model = (
            (f"<start_of_turn>{role}\n", "<end_of_turn>\n") for role in ("user", "model")
        )
        return _ALTERNATING + _turns(model[0], user=user, assistant=model)
    if has("[SYSTEM_PROMPT]"):
        system = "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"
        return _turns("", system=system, user=("[INST]", "[/INST]"), assistant=("", "</s>"))
    if has("<|start_header_id|>"):
        return _headed("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>")
    if go_template.startswith("qwen3"):
        is_newer = go_template.startswith("qwen3.")
        thinks = is_newer or has("thinking")
        return _qwen(has_xml_calls=is_newer or has("coder"), thinks=thinks, opens_thought=thinks)
    if has("<|im_start|>") and has("<tool_response>"):  # Qwen2.5's and Qwen3's
        return _qwen(has_xml_calls=has("<function="), thinks=has("<think>"), opens_thought=False)
    if has("<|im_start|>", "lfm2") and not has("<|im_sep|>"):
        return _headed("<|im_start|>{}\n", "<|im_end|>\n")
    if has("<|assistant|>") and has("<|end|>"):
        return _headed("<|{}|>\n", "<|end|>\n")
    return None
