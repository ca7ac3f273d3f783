"""Tokenizes an OpenAI request the way vLLM's server does with its default flags.

Invariant: the token ids equal the server's, or the request is refused. A chat template may print a message or a tool
as JSON, so even the order of their fields follows the server. tests/engines/vllm/test_tokenizing.py compares the two.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from kvloom.core.parsing import check_str, parse_bool
from kvloom.core.prompt import Prompt

Tokenizer = Any  # one of transformers', which is imported only when one is loaded
TemplateMessage = dict[str, Any]  # a message as a chat template takes it

_UNSUPPORTED_FIELDS = ("prompt_embeds", "truncate_prompt_tokens", "chat_template")
# Each type of content part that is text, and the field that has the text.
_TEXT_FIELD_OF_PART = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
# The server drops a system prompt's first line if it starts with this, because the line differs in each request.
_BILLING_HEADER = "x-anthropic-billing-header"
# A template that loops over a message's content takes it as a list of parts. Any other takes one string.
_LOOP_OVER_CONTENT = re.compile(r"""for\s+\w+\s+in\s+(?:content|\w+\.content|\w+\[["']content["']\])(?![\w.\[])""")
_DEVELOPER_ROLE = re.compile("[\"']developer[\"']")


# The fields of a chat request that affect its prompt. Those of type Any go to the template unchecked.


class _ToolFunction(msgspec.Struct):
    name: str
    description: Any = None
    parameters: Any = None
    strict: Any = None
    defer_loading: Any = None


class _Tool(msgspec.Struct):
    function: _ToolFunction
    defer_loading: Any = None


class _FunctionCall(msgspec.Struct):
    name: Any = None
    arguments: Any = None


class _ToolCall(msgspec.Struct):
    function: _FunctionCall
    id: Any = None
    type: Any = None


class _ChatMessage(msgspec.Struct):
    role: str
    content: str | list[str | dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_call_id: Any = None
    name: Any = None


class _ChatRequest(msgspec.Struct):
    messages: list[_ChatMessage]
    tools: list[_Tool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Any = None
    reasoning_effort: Any = None


def load_tokenizer(name: str) -> Tokenizer:
    """Load a tokenizer from its folder, or by its name on Hugging Face. No remote code is run."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # noqa: BLE001  (a bad file can raise anything)
        raise ValueError(f"the tokenizer {name!r} did not load: {error}") from None


def tokenize_request(body: Mapping[str, Any], tokenizer: Tokenizer) -> list[int]:
    """Return the prompt token ids of a chat or completion request. `tokenizer` may be None if it has them already."""
    for name in _UNSUPPORTED_FIELDS:
        if body.get(name) is not None:
            raise ValueError(f"a request with {name!r} cannot be tokenised here; give its token ids")
    if body.get("messages") is not None:
        rendered = _render_chat(body, tokenizer)
        return _encode(rendered, tokenizer, _read_switch(body, "add_special_tokens", default=False))

    prompt = body.get("prompt")
    if prompt is None:
        raise ValueError("a request needs 'messages' or 'prompt'")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):  # a batch
        if len(prompt) > 1:
            raise ValueError(f"the request has {len(prompt)} prompts; give one in each")
        prompt = prompt[0]
    if isinstance(prompt, list):
        return Prompt(prompt).tokens
    return _encode(check_str("prompt", prompt), tokenizer, _read_switch(body, "add_special_tokens", default=True))


def _encode(prompt: str, tokenizer: Tokenizer, add_special_tokens: bool) -> list[int]:
    prompt.encode()  # half a surrogate pair raises a ValueError here, and would raise a TypeError in the tokenizer
    return list(tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False))


def _read_switch(body: Mapping[str, Any], name: str, *, default: bool) -> bool:
    if body.get(name) is None:
        return default
    try:
        return parse_bool(body[name])
    except ValueError:
        raise ValueError(f"{name} must be true or false") from None


def _render_chat(body: Mapping[str, Any], tokenizer: Tokenizer) -> str:
    """Return the text that the tokenizer's chat template makes of a chat request."""
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("the tokenizer has no chat template, so it cannot take 'messages'")
    try:
        request = msgspec.convert(body, _ChatRequest)
    except msgspec.ValidationError as error:
        raise ValueError(f"bad chat request: {error}") from None

    tools = None if request.tools is None else [_format_tool(tool) for tool in request.tools]
    template = tokenizer.get_chat_template(None, tools)
    content_as_parts = bool(_LOOP_OVER_CONTENT.search(template))
    messages = [_format_message(message, content_as_parts=content_as_parts) for message in request.messages]
    if any(message["role"] == "developer" for message in messages) and not _DEVELOPER_ROLE.search(template):
        messages = _merge_instructions(messages)

    options = {"tools": tools, **(request.chat_template_kwargs or {})}
    options |= _without_none(documents=request.documents, reasoning_effort=request.reasoning_effort)
    if request.reasoning_effort:
        options.setdefault("enable_thinking", request.reasoning_effort != "none")
    options |= {
        "add_generation_prompt": _read_switch(body, "add_generation_prompt", default=True),
        "continue_final_message": _read_switch(body, "continue_final_message", default=False),
        "chat_template": template,
        "tokenize": False,
    }
    try:
        return str(tokenizer.apply_chat_template(messages, **options))
    except Exception as error:  # noqa: BLE001  (a template is a program, and can raise anything)
        raise ValueError(f"the chat template refused the request: {error}") from None


def _format_message(message: _ChatMessage, *, content_as_parts: bool) -> TemplateMessage:
    texts = _texts_of_message(message)
    formatted: TemplateMessage = {"role": message.role}
    if not content_as_parts:
        formatted["content"] = "\n".join(part for part in texts if part)
    elif message.role == "tool":  # the server gives a tool's result as one string to every template
        formatted["content"] = "\n".join(texts)
    else:
        formatted["content"] = [{"type": "text", "text": part} for part in texts]

    if message.role == "assistant":
        if message.tool_calls:
            formatted["tool_calls"] = [_format_tool_call(call) for call in message.tool_calls]
        reasoning = message.reasoning or message.reasoning_content
        formatted |= _without_none(reasoning=reasoning, reasoning_content=reasoning)
    return formatted | _without_none(tool_call_id=message.tool_call_id, name=message.name)


def _texts_of_message(message: _ChatMessage) -> list[str]:
    """Return the text of each part of a message's content."""
    content = message.content
    if message.role == "assistant" and not content and message.refusal:
        content = message.refusal
    if content is None:
        return []
    texts = [content] if isinstance(content, str) else [_text_of_part(part) for part in content]
    return _drop_billing_headers(texts) if message.role == "system" else texts


def _text_of_part(part: str | dict[str, Any]) -> str:
    if isinstance(part, str):
        return part
    part_type = str(part.get("type") or next(iter(part), "text"))  # without a type, the first field says what it is
    if part_type not in _TEXT_FIELD_OF_PART:
        raise ValueError(f"content of type {part_type[:40]!r} cannot be tokenised here, only text")
    return check_str("a part's text", part.get(_TEXT_FIELD_OF_PART[part_type]))


def _drop_billing_headers(texts: list[str]) -> list[str]:
    """Remove the header's line from each text that starts with it, and the whole text if it has no other line."""
    kept = []
    for part in texts:
        if not part.startswith(_BILLING_HEADER):
            kept.append(part)
        elif other_lines := part.partition("\n")[2]:
            kept.append(other_lines)
    return kept


def _format_tool_call(call: _ToolCall) -> dict[str, Any]:
    function = {"arguments": _parse_call_arguments(call.function.arguments), "name": call.function.name}
    return _without_none(id=call.id, function=function, type=call.type)


def _parse_call_arguments(arguments: object) -> dict[str, Any]:
    """Return a tool call's arguments, which the API gives as JSON text, as a dict. Anything else becomes empty."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return {}
    return arguments if isinstance(arguments, dict) else {}


def _format_tool(tool: _Tool) -> dict[str, Any]:
    function = tool.function
    # A function inherits `defer_loading` from its tool.
    defer_loading = tool.defer_loading if function.defer_loading is None else function.defer_loading
    formatted = {"name": function.name, "description": function.description, "parameters": function.parameters}
    formatted |= _without_none(strict=function.strict, defer_loading=defer_loading)
    return _without_none(type="function", function=formatted, defer_loading=tool.defer_loading)


def _merge_instructions(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Join all system and developer messages into one system message in first place.

    The server does this for a template that does not know the role "developer".
    """
    instruction_roles = ("system", "developer")
    conversation = [message for message in messages if message["role"] not in instruction_roles]
    if conversation == messages[1:]:  # the only instruction is in first place already
        return [messages[0] | {"role": "system"}, *conversation]

    instructions = []
    for message in messages:
        if message["role"] not in instruction_roles:
            continue
        content = message["content"]
        if not isinstance(content, str):
            content = "\n".join(part["text"] for part in content)
        if content:
            instructions.append(content)
    return [{"role": "system", "content": "\n\n".join(instructions)}, *conversation]


def _without_none(**fields: object) -> dict[str, Any]:
    """Return the fields whose value is not None, in the order given."""
    return {name: value for name, value in fields.items() if value is not None}
