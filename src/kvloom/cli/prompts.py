"""The flags with which a command names a prompt, and the file that holds it."""

import inspect
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from kvloom.cli import tokenizing
from kvloom.config.lmcache.requests import translate
from kvloom.core.parsing import read_text_file
from kvloom.daemon.admin.commands import Target

MAX_FILE_BYTES = 16 << 20
Command = Callable[..., None]


def _flag(about: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=about, metavar=metavar, rich_help_panel="The prompt", show_default=False)


def target_of(
    file: Annotated[
        str | None, typer.Argument(help="A prompt: a JSON list of token ids, an OpenAI request, or text. - is stdin.")
    ] = None,
    request: Annotated[str | None, _flag("A recent request instead: its id, or last.")] = None,
    model: Annotated[str | None, _flag("The model's served name, or the start of its fingerprint.")] = None,
    tokenizer: Annotated[str | None, _flag("For text: a folder or a name on Hugging Face.")] = None,
    salt: Annotated[str | None, _flag("The tenant's salt.")] = None,
    adapter: Annotated[str | None, _flag("The adapter's fingerprint, as `explain` shows it.")] = None,
    tag: Annotated[list[str] | None, _flag("May be repeated.", metavar="NAME=VALUE")] = None,
    media: Annotated[list[str] | None, _flag("May be repeated.", metavar="ID:OFFSET:LENGTH")] = None,
) -> dict[str, Any]:
    """A flag beats the file."""
    given: dict[str, Any] = {"request": request, "model": model, "salt": salt, "adapter": adapter}
    given |= {"tags": dict(map(_tag, tag or ())) or None, "media": [_media(item) for item in media or ()] or None}
    read = {} if file is None else _read(file, tokenizer)
    return read | {name: one for name, one in given.items() if one is not None}


def with_prompt(command: Any) -> Command:
    """The command takes the flags as `**flags`, for `target_of`."""
    own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
    flags = [p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(target_of).parameters.values()]
    command.__signature__ = inspect.Signature(own + flags)
    command.__annotations__ |= {flag.name: flag.annotation for flag in flags}
    return command  # type: ignore[no-any-return]


def _read(file: str, tokenizer: str | None) -> dict[str, Any]:
    try:
        content = read_text_file(sys.stdin.fileno() if file == "-" else file, MAX_FILE_BYTES)  # type: ignore[arg-type]
        is_json = file.lower().endswith(".json") or (not file.lower().endswith(".txt") and _looks_like_json(content))
        body = json.loads(content) if is_json else {"prompt": content}
        if not isinstance(body, dict):
            body = {"tokens": body}
        if "tokens" not in body:
            return _of_request(body, tokenizer)
        if body["tokens"] is None:  # it would select every prompt
            raise ValueError("it has no tokens")
        for name in body.keys() - set(Target.__struct_fields__):
            raise ValueError(f"{name[:40]!r} is no part of a prompt; give a command's own fields as flags")
        return body
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read a prompt from {file!r}: {getattr(error, 'strerror', None) or error}") from None


def _looks_like_json(content: str) -> bool:
    return content.lstrip().startswith(("[", "{"))


def _of_request(body: dict[str, Any], tokenizer: str | None) -> dict[str, Any]:
    if not isinstance(params := body.get("kv_transfer_params") or {}, dict):
        raise ValueError("'kv_transfer_params' is not an object")
    prefix = "kvloom.tag."
    tags = {name.removeprefix(prefix): str(one) for name, one in translate(params).items() if name.startswith(prefix)}
    tokens = body.get("prompt")
    if isinstance(tokens, list) and tokens and all(isinstance(one, list) for one in tokens):
        tokens = tokenizing.request_tokens(body, tokenizer=None)
    elif not (isinstance(tokens, list) and all(isinstance(token, int) for token in tokens)):
        if not tokenizer:
            raise ValueError("it holds text, so give --tokenizer")
        tokens = tokenizing.request_tokens(body, tokenizing.load(tokenizer))
    return {"tokens": tokens, "salt": body.get("cache_salt"), "tags": tags, "model": body.get("model") or None}


def _tag(written: str) -> tuple[str, str]:
    name, equals, value = written.partition("=")
    if not equals:
        raise ValueError(f"write a tag as NAME=VALUE, not as {written!r}")
    return name, value


def _media(written: str) -> dict[str, Any]:
    name, *place = written.rsplit(":", 2)
    if len(place) != 2 or not all(map(str.isdecimal, place)):
        raise ValueError(f"write a media item as ID:OFFSET:LENGTH, not as {written!r}")
    return {"id": name, "offset": int(place[0]), "length": int(place[1])}
