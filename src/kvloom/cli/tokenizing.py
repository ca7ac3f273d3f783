"""An OpenAI request's tokens, as vLLM's server makes them with its default flags."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kvloom.core.parsing import parse_switch, text
from kvloom.core.prompt import Prompt

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text"}  # the field of each
_TEXT_PARTS |= {"refusal": "refusal", "thinking": "thinking"}
_BILLING_LINE = "x-anthropic-billing-header"  # the server drops it from a system prompt, as it differs in each request
_READS_PARTS = re.compile(r"""for\s+\w+\s+in\s+(?:content|\w+\.content|\w+\[["']content["']\])(?![\w.\[])""")


def load(name: str) -> Any:
    """A tokenizer of transformers', by its folder or its name on Hugging Face."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # noqa: BLE001  (a bad file can raise anything)
        raise ValueError(f"the tokenizer {name!r} did not load: {error}") from None


def request_tokens(body: Mapping[str, Any], tokenizer: Any) -> list[int]:
    """Of a chat or completion request. A prompt of token ids needs no tokenizer."""
    for name in ("prompt_embeds", "truncate_prompt_tokens", "chat_template"):
        if body.get(name) is not None:
            raise ValueError(f"a request with {name!r} cannot be tokenised here; give its token ids")
    if body.get("messages") is not None:
        return _encode(_render(body, tokenizer), tokenizer, _switch(body, "add_special_tokens", False))
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError(f"the request has {len(prompt)} prompts; give one in each")
        prompt = prompt[0]
    if isinstance(prompt, list):
        return Prompt(prompt).tokens
    if prompt is None:
        raise ValueError("a request needs 'messages' or 'prompt'")
    return _encode(text("prompt", prompt), tokenizer, _switch(body, "add_special_tokens", True))


def _encode(prompt: str, tokenizer: Any, special: bool) -> list[int]:
    prompt.encode()  # half a surrogate pair is a ValueError here, and a TypeError in the tokenizer
    return list(tokenizer.encode(prompt, add_special_tokens=special, verbose=False))


def _switch(body: Mapping[str, Any], name: str, default: bool) -> bool:
    try:
        return default if body.get(name) is None else parse_switch(body[name])
    except ValueError:
        raise ValueError(f"{name} must be true or false") from None


def _render(body: Mapping[str, Any], tokenizer: Any) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("the tokenizer has no chat template, so it cannot take 'messages'")
    tools = None if body.get("tools") is None else [_tool(tool) for tool in _objects("tools", body["tools"])]
    template = tokenizer.get_chat_template(None, tools)
    messages = [_message(one, bool(_READS_PARTS.search(template))) for one in _objects("messages", body["messages"])]
    if any(one["role"] == "developer" for one in messages) and not re.search("[\"']developer[\"']", template):
        messages = _without_developer(messages)
    options = dict(_object("chat_template_kwargs", body.get("chat_template_kwargs") or {}))
    options |= _given(body, "documents", "reasoning_effort")
    if effort := body.get("reasoning_effort"):
        options.setdefault("enable_thinking", effort != "none")
    options |= {
        "add_generation_prompt": _switch(body, "add_generation_prompt", True),
        "continue_final_message": _switch(body, "continue_final_message", False),
        "chat_template": template,
        "tokenize": False,
    }
    try:
        return str(tokenizer.apply_chat_template(messages, **{"tools": tools, **options}))
    except Exception as error:  # noqa: BLE001  (a template is a program)
        raise ValueError(f"the chat template refused the request: {error}") from None


def _message(message: Mapping[str, Any], as_parts: bool) -> dict[str, Any]:
    role, content = text("a message's role", message.get("role")), message.get("content")
    if role == "assistant" and not content and message.get("refusal"):
        content = message["refusal"]
    if content is None or isinstance(content, str):
        texts = [] if content is None else [content]
    elif isinstance(content, list):
        texts = [part if isinstance(part, str) else _part_text(_object("a part of content", part)) for part in content]
    else:
        raise ValueError(f"a message's content must be a string or a list, not {type(content).__name__}")
    if role == "system":
        texts = [rest for one in texts for rest in _without_billing(one)]
    result: dict[str, Any] = {"role": role, "content": "\n".join(texts if as_parts else filter(None, texts))}
    if as_parts and role != "tool":
        result["content"] = [{"type": "text", "text": one} for one in texts]
    if role == "assistant":
        if message.get("tool_calls"):
            result["tool_calls"] = [_call(call) for call in _objects("tool_calls", message["tool_calls"])]
        if (reasoning := message.get("reasoning") or message.get("reasoning_content")) is not None:
            result |= {"reasoning": reasoning, "reasoning_content": reasoning}
    return result | _given(message, "tool_call_id", "name")


def _without_billing(part: str) -> list[str]:
    if not part.startswith(_BILLING_LINE):
        return [part]
    return [rest] if (rest := part.partition("\n")[2]) else []


def _part_text(part: Mapping[str, Any]) -> str:
    kind = str(part.get("type") or next(iter(part), "text"))
    if kind not in _TEXT_PARTS:
        raise ValueError(f"content of type {kind[:40]!r} cannot be tokenised here, only text")
    return text("a part's text", part.get(_TEXT_PARTS[kind]))


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Templates take a call's arguments as an object, and the API gives them as JSON. Any other becomes empty."""
    function = _object("a tool call's function", call.get("function"))
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = {}
    shown = {"arguments": arguments if isinstance(arguments, dict) else {}, "name": function.get("name")}
    return _given(call, "id") | {"function": shown} | _given(call, "type")  # in the server's order


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Templates print this, so its fields are the server's, in the server's order."""
    function = _object("a tool's function", tool.get("function"))
    shown = {name: function.get(name) for name in ("name", "description", "parameters")}
    text("a tool's name", shown["name"])
    deferred = _given(tool, "defer_loading")
    shown |= _given(function, "strict") | deferred | _given(function, "defer_loading")
    return {"type": "function", "function": shown} | deferred


def _without_developer(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that lacks that role: all instructions become one system message, in first place."""
    roles, texts = ("system", "developer"), []
    rest = [message for message in messages if message["role"] not in roles]
    if rest == messages[1:]:
        return [messages[0] | {"role": "system"}, *rest]
    for content in (message["content"] for message in messages if message["role"] in roles):
        texts.append(content if isinstance(content, str) else "\n".join(part["text"] for part in content))
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *rest]


def _given(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: fields[name] for name in names if fields.get(name) is not None}


def _object(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be an object, not {type(value).__name__}")
    return value


def _objects(name: str, values: Any) -> list[Mapping[str, Any]]:
    if not isinstance(values, list):
        raise ValueError(f"{name} must be a list, not {type(values).__name__}")
    return [_object(f"each of {name}", value) for value in values]
