"""Real chat templates, which the trl package has copies of, and a scripted model under each."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from draftline.checkpoint.registry import open_checkpoint
from draftline.text.formats.registry import format_of
from support.scripted import Scripted

if not find_spec("trl"):
    pytest.skip("trl is not installed", allow_module_level=True)
FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
BY_SYNTAX = {
    "Hermes": "qwen2_5",
    "QwenXml": "qwen3_coder",
    "Glm": "glm4moe",
    "Gemma": "gemma4",
    "Mistral": "mistral_medium_3_5",
    "Pythonic": "lfm2_2_5_v2",
    "Llama": "llama3_2",
    "Harmony": "gptoss",
    "JsonList": "phi4_mini",
    "DeepSeek": "deepseek_r1_distill",
}


def source_of(name):
    if "/" in name:
        return open_checkpoint(name).chat_template._sources["default"]
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def scripted(folder, source, special=True, **arguments):
    markers = format_of(lambda word: word in source, ()).markers
    special = [
        marker for marker in markers if special and marker.count("|") <= 2 and " " not in marker
    ]
    model = Scripted(
        folder, source, [marker for marker in special if marker.endswith((">", "]"))], **arguments
    )
    model.inputs.tokenizer.named_tokens["eos_token"] = "</s>"
    return model
