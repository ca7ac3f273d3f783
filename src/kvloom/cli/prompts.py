"""The flags with which an admin command selects a prompt, and the reader of a prompt's file."""

import inspect
import json
import sys
from typing import Annotated, Any

import typer

from kvloom.cli import tokenizing
from kvloom.cli.options import CommandFunction, add_parameters
from kvloom.config.lmcache.request_options import translate_request_options
from kvloom.core.parsing import read_text_file
from kvloom.daemon.admin.commands import PromptTarget

MAX_FILE_BYTES = 16 << 20
_TAG_PREFIX = "kvloom.tag."


def _flag(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="The prompt", show_default=False)


def read_target(
    file: Annotated[
        str | None,
        typer.Argument(help="A prompt's file: a JSON list of token ids, an OpenAI request, or text. - is stdin."),
    ] = None,
    request: Annotated[str | None, _flag("Use a recent request's prompt: give its id, or last.")] = None,
    model: Annotated[str | None, _flag("The served model name, or the start of the model's fingerprint.")] = None,
    tokenizer: Annotated[str | None, _flag("The tokenizer for text: a folder, or a name on Hugging Face.")] = None,
    salt: Annotated[str | None, _flag("The tenant's cache_salt.")] = None,
    adapter: Annotated[str | None, _flag("The LoRA adapter's fingerprint, as `explain` shows it.")] = None,
    tag: Annotated[list[str] | None, _flag("A tag of the request; may be repeated.", "NAME=VALUE")] = None,
    media: Annotated[list[str] | None, _flag("A multimodal item; may be repeated.", "ID:OFFSET:LENGTH")] = None,
) -> dict[str, Any]:
    """Return the fields of the `PromptTarget` that the flags and the file select. A flag overrides the file.

    The parameters are the flags that `with_prompt_flags` adds to a command.
    """
    flags = {"request": request, "model": model, "salt": salt, "adapter": adapter}
    from_flags: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    if tag:
        from_flags["tags"] = dict(_parse_tag(text) for text in tag)
    if media:
        from_flags["media"] = [_parse_media_item(text) for text in media]
    if file is None:
        return from_flags
    return _read_prompt_file(file, tokenizer) | from_flags


def with_prompt_flags(command: CommandFunction) -> CommandFunction:
    """Give a command the flags that select a prompt. It must pass its `**flags` to `read_target`."""
    parameters = inspect.signature(read_target).parameters.values()
    return add_parameters(command, [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters])


def _parse_tag(text: str) -> tuple[str, str]:
    name, equals_sign, value = text.partition("=")
    if not equals_sign:
        raise ValueError(f"write a tag as NAME=VALUE, not as {text!r}")
    return name, value


def _parse_media_item(text: str) -> dict[str, Any]:
    media_id, *numbers = text.rsplit(":", 2)
    if len(numbers) != 2 or not all(number.isdecimal() for number in numbers):
        raise ValueError(f"write a media item as ID:OFFSET:LENGTH, not as {text!r}")
    offset, length = numbers
    return {"id": media_id, "offset": int(offset), "length": int(length)}


def _read_prompt_file(file: str, tokenizer_name: str | None) -> dict[str, Any]:
    """Return a `PromptTarget`'s fields from a file of text, token ids, an OpenAI request, or those fields."""
    try:
        source: Any = sys.stdin.fileno() if file == "-" else file
        content = read_text_file(source, MAX_FILE_BYTES)
        if not _is_json(file, content):
            return _target_from_request({"prompt": content}, tokenizer_name)
        body = json.loads(content)
        if not isinstance(body, dict):
            body = {"tokens": body}
        if "tokens" not in body:
            return _target_from_request(body, tokenizer_name)
        _check_target_fields(body)
        return body
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read a prompt from {file!r}: {reason}") from None


def _is_json(file: str, content: str) -> bool:
    """Return whether a prompt's file is JSON, by its suffix, or else by its first character."""
    if file.lower().endswith(".json"):
        return True
    if file.lower().endswith(".txt"):
        return False
    return content.lstrip().startswith(("[", "{"))


def _check_target_fields(body: dict[str, Any]) -> None:
    if body["tokens"] is None:  # a target without tokens would select every prompt
        raise ValueError("it has no tokens")
    for name in body:
        if name not in PromptTarget.__struct_fields__:
            raise ValueError(f"{name[:40]!r} is no part of a prompt; give a command's own fields as flags")


def _target_from_request(body: dict[str, Any], tokenizer_name: str | None) -> dict[str, Any]:
    """Return the fields of a `PromptTarget` for an OpenAI request."""
    params = body.get("kv_transfer_params") or {}
    if not isinstance(params, dict):
        raise ValueError("'kv_transfer_params' is not an object")
    tags = {
        name.removeprefix(_TAG_PREFIX): str(value)
        for name, value in translate_request_options(params).items()
        if name.startswith(_TAG_PREFIX)
    }
    return {
        "tokens": _tokens_of_request(body, tokenizer_name),
        "salt": body.get("cache_salt"),
        "tags": tags,
        "model": body.get("model") or None,
    }


def _tokens_of_request(body: dict[str, Any], tokenizer_name: str | None) -> list[int]:
    """Return a request's token ids. The tokenizer is loaded only for text."""
    prompt = body.get("prompt")
    if isinstance(prompt, list):
        if all(isinstance(item, int) for item in prompt):
            return prompt
        if all(isinstance(item, list) for item in prompt):  # a batch of lists of token ids
            return tokenizing.tokenize_request(body, tokenizer=None)
    if not tokenizer_name:
        raise ValueError("it holds text, so give --tokenizer")
    return tokenizing.tokenize_request(body, tokenizing.load_tokenizer(tokenizer_name))
