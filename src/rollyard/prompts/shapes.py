"""Recognition of the row formats of verl, open-instruct, slime, TRL, OpenAI's batch files and plain data sets."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rollyard.chat.images import to_png
from rollyard.chat.messages import clean_messages, place_images, without_nulls
from rollyard.errors import InputError
from rollyard.prompts.layout import MAX_ROW_CHARS, PROMPT_COLUMNS, SAMPLING_COLUMNS, TOO_LARGE, Layout, Unusable, plain
from rollyard.types import Message, Sampling, Tokens, as_tokens

_ANSWER_COLUMNS = ("reward_model", "ground_truth", "label", "answer", "answers", "golden_answers", "solution")
_IMAGES, _OTHER_MEDIA = ("images", "image"), ("videos", "audios")
_KNOWN = {*PROMPT_COLUMNS, *_ANSWER_COLUMNS, *SAMPLING_COLUMNS, *_IMAGES, *_OTHER_MEDIA}
_KNOWN |= {"data_source", "dataset", "extra_info", "metadata", "tools", "custom_id", "agent_name"}
_QUESTIONS = ("question", "problem")  # something to ask, where a `prompt` is something to continue
_ALIASES = {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens"}
# To ignore one of these would give other samples than the row asks for.
_UNSUPPORTED = ("logit_bias", "response_format", "suffix")


@dataclass(slots=True)
class RowFields:
    """The content of a row, whatever its format. Exactly one of `token_ids`, `text` and `messages` is set."""

    metadata: dict[str, Any]
    token_ids: Tokens | None = None
    text: str | None = None
    messages: list[Message] | None = None
    is_question: bool = False
    tools: list[dict[str, Any]] | None = None
    answer: Any = None
    data_source: str | list[str] | None = None
    sampling: dict[str, Any] = field(default_factory=dict)


def normalise_columns(value: Any, layout: Layout) -> dict[str, Any]:
    """Return the row as a dict of plain values. Known column names are matched in any letter case."""
    if not isinstance(value, Mapping):
        if not (isinstance(value, str | list | tuple) or hasattr(value, "tolist")):
            raise Unusable(f"it is {'null' if value is None else 'a ' + type(value).__name__}, not a row or a prompt")
        value = {layout.prompt_column or "prompt": value}
    named = {name.strip().lower(): name for name in (layout.prompt_column, layout.answer_column) if name}
    row = {}
    for key, cell in value.items():
        folded = str(key).strip().lower()
        name = named.get(folded) or (folded if folded in _KNOWN else key)
        if name != key and (name in value or name in row):
            name = key
        row[plain(name)] = cell if name == "prompt_token_ids" else plain(cell, 1)
    return row


def extract_fields(row: dict[str, Any], layout: Layout, folder: Path | None = None) -> RowFields:
    """Find a row's prompt, answer, tools and sampling settings. A relative image path starts at `folder`."""
    column = _prompt_column(row, layout)
    fields = RowFields(metadata={name: row[name] for name in row if name not in (column, *_IMAGES)})
    if media := next((kind for kind in _OTHER_MEDIA if row.get(kind)), None):
        raise InputError(f"it has {media}, and only text and images are supported")
    prompt, tools = row[column], row.get("tools")
    if column == "body":
        prompt, tools = prompt.get("messages") or prompt.get("prompt"), prompt.get("tools")
        fields.sampling = _openai_settings(row["body"])
    for name in SAMPLING_COLUMNS:
        if (settings := unquoted(row.get(name))) is not None:
            if not isinstance(settings, dict):
                raise InputError(f"its {name!r} must be an object of sampling settings")
            fields.sampling |= _sampling_overrides(settings)
    _read_prompt(fields, prompt, column, layout, folder)
    _read_images(fields, row, folder)
    if isinstance(tools := unquoted(tools), list):  # open-instruct's are names, which no template takes
        fields.tools = [without_nulls(tool) for tool in tools if isinstance(tool, dict)] or None
    fields.answer = _answer(row, column, layout)
    extra = row.get("metadata")
    sources = (isinstance(extra, dict) and extra.get("rm_type"), row.get("data_source"), row.get("dataset"))
    fields.data_source = next((source for source in sources if source and isinstance(source, str | list)), None)
    return fields


def _prompt_column(row: dict[str, Any], layout: Layout) -> str:
    names = [layout.prompt_column] if layout.prompt_column else PROMPT_COLUMNS
    present = [name for name in names if name in row and (name != "body" or isinstance(row[name], dict))]
    if "instruction" in row and not layout.prompt_column:  # there, `input` is only a part of the prompt
        present = [name for name in present if name != "input"]
    if not present:
        wanted = f"column {layout.prompt_column!r}" if layout.prompt_column else f"prompt column ({', '.join(names)})"
        has = ", ".join(str(name)[:40] for name in list(row)[:20]) or "none"
        raise Unusable(f"it has no {wanted}; its columns are: {has}. Name the right one with --prompt-column")
    return next((name for name in present if row[name] is not None), present[0])


def _read_prompt(fields: RowFields, prompt: Any, column: str, layout: Layout, folder: Path | None) -> None:
    if hasattr(prompt, "tolist") and not isinstance(prompt, np.ndarray):
        prompt = prompt.tolist()
    if prompt is None or (isinstance(prompt, str | list | tuple | np.ndarray) and not len(prompt)):
        raise InputError(f"its {column!r} is empty")
    if column in ("messages", "prompt_token_ids"):
        prompt = unquoted(prompt)
    if isinstance(prompt, str) and column not in ("messages", "prompt_token_ids"):
        if len(prompt) > MAX_ROW_CHARS:
            raise InputError(TOO_LARGE)
        if not prompt.strip():
            raise InputError(f"its {column!r} is empty")
        if layout.chat:
            fields.messages = [{"role": "user", "content": prompt}]
        else:
            fields.text, fields.is_question = prompt, layout.chat is None and column in _QUESTIONS
    elif not isinstance(prompt, list | tuple | np.ndarray) or not len(prompt):
        raise InputError(f"its {column!r} is neither text, a list of messages nor a list of token ids")
    elif column == "messages" or isinstance(prompt[0], dict):
        fields.messages = clean_messages(prompt, folder)
        if column == "messages" and len(fields.messages) > 1 and fields.messages[-1]["role"] == "assistant":
            fields.messages.pop()  # open-instruct keeps the reference answer there
    else:
        fields.token_ids = as_tokens(prompt)


def _read_images(fields: RowFields, row: dict[str, Any], folder: Path | None) -> None:
    cells = [unquoted(row.get(name)) for name in _IMAGES]
    given: Any = next((cell for cell in cells if cell and cell == cell), [])  # pandas has NaN for none
    images = [to_png(image, folder) for image in (given if isinstance(given, list | tuple) else [given])]
    if images and fields.token_ids is not None:
        raise InputError("it has images and token ids, and images need a prompt of text or messages")
    if images and fields.text is not None:
        fields.messages = [{"role": "user", "content": fields.text}]
        fields.text, fields.is_question = None, False
    if fields.messages:
        place_images(fields.messages, images, needs_placeholders="data_source" in row)  # as verl demands


def unquoted(value: Any) -> Any:
    """Parse a list or an object that was stored as a JSON string. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return plain(json.loads(value), 1)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{value[:40]!r}... is not valid JSON ({error})") from None
    return value


def _sampling_overrides(settings: dict[str, Any]) -> dict[str, Any]:
    return {_ALIASES.get(key, key): value for key, value in settings.items() if value is not None}


def _openai_settings(body: dict[str, Any]) -> dict[str, Any]:
    for name in _UNSUPPORTED:
        if body.get(name) and body[name] != {"type": "text"}:
            raise InputError(f"its body has {name!r}, which is not supported")
    return {
        key: value
        for key, value in _sampling_overrides(body).items()
        if key == "n" or key in Sampling.__dataclass_fields__
    }


def _answer(row: dict[str, Any], prompt_column: str, layout: Layout) -> Any:
    if path := layout.answer_column:
        found: Any = row
        for key in [path] if path in row else path.split("."):
            if not isinstance(found, dict) or key not in found:
                raise Unusable(f"it has no column {path!r}; its columns are: {', '.join(map(str, row))}")
            found = found[key]
        return found
    for name in _ANSWER_COLUMNS:
        found = row.get(name)
        if name == "reward_model":
            found = found.get("ground_truth") if isinstance(found, dict) else None
        if name == "answer" and prompt_column == "question" and isinstance(found, str) and "####" in found:
            return found.rpartition("####")[2].strip()  # GSM8K's worked solution ends in its result
        if found is not None:
            return found
    return None
