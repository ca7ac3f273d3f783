"""The commands that take settings: `server`, `coordinator` and `config`."""

import dataclasses
import json
import logging
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer
import yaml

from kvloom.cli.options import Json, take_lmcache, with_settings
from kvloom.config import FIELDS, load_settings, resolve, shown
from kvloom.config.lmcache.convert import socket_of
from kvloom.config.lmcache.flags import COORDINATOR_FLAGS, SERVER_FLAGS
from kvloom.core.keys import LOSSY
from kvloom.core.parsing import format_size
from kvloom.core.urls import HIDDEN

DEFAULT_HTTP, COORDINATOR_HTTP = "127.0.0.1:8080", "127.0.0.1:9300"
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
JsonLog = Annotated[bool, typer.Option("--json", help="Log one JSON object a line.")]


@with_settings(
    *(name for name, field in FIELDS.items() if field["daemon"]), "chunk_size", "codec", lmcache=SERVER_FLAGS
)
def server(
    config: Annotated[Path | None, typer.Option(help="A YAML or JSON file of settings.")] = None,
    as_json: JsonLog = False,
    **flags: object,
) -> None:
    """Run a daemon that several engines and models share. It also takes the flags of `lmcache server`."""
    from kvloom.daemon.launch import serve

    _start_log(as_json)
    theirs = take_lmcache(flags, SERVER_FLAGS)
    settings = load_settings(flags, config, serving=True, flags=theirs)
    if settings.codec in LOSSY:
        raise ValueError(f"the lossy codec {settings.codec} is each client's own choice; set 'codec' there")
    serve(dataclasses.replace(settings, listen=settings.listen or socket_of(), http=settings.http or DEFAULT_HTTP))


@with_settings("fleet", "http", "http_key", "blend_probe_stride", lmcache=COORDINATOR_FLAGS)
def coordinator(
    config: Annotated[Path | None, typer.Option(help="A YAML or JSON file of settings.")] = None,
    as_json: JsonLog = False,
    **flags: object,
) -> None:
    """Tell routers, over HTTP, which nodes of a fleet hold a prompt. It also takes LMCache's flags."""
    import asyncio

    from kvloom.store.tiers.schemes import needing

    _start_log(as_json)
    theirs = take_lmcache(flags, COORDINATOR_FLAGS)
    settings = load_settings(flags, config, serving=True, flags=theirs)
    if not settings.fleet or settings.http == "off":
        raise ValueError("a coordinator needs 'http', and the directory's URL in 'fleet', such as redis://127.0.0.1")
    with needing("a coordinator"):
        from kvloom.daemon.coordinator import coordinate

    asyncio.run(coordinate(settings, settings.http or COORDINATOR_HTTP))


@with_settings(*FIELDS, lmcache=SERVER_FLAGS)
def config(
    file: Annotated[Path | None, typer.Argument(help="A YAML or JSON file of settings.")] = None,
    as_json: Json = False,
    **flags: object,
) -> None:
    """Print the settings that follow from the file, the variables and the flags, be they kvloom's or LMCache's."""
    theirs = take_lmcache(flags, SERVER_FLAGS)
    resolved = resolve(flags, file, flags=theirs)
    for note in resolved.notes:
        print(f"# {' '.join(note.splitlines())}", file=sys.stderr if as_json else sys.stdout)
    settings = shown(resolved.settings)
    if settings["address"]:  # the daemon there has its own
        settings |= {name: None for name, field in FIELDS.items() if field["daemon"]}
    if as_json:
        print(json.dumps(settings, indent=2))
        return
    for name, value in settings.items():
        if FIELDS[name]["secret"] and HIDDEN in str(value):
            print(f"# Write the credentials in the place of {HIDDEN}, or give KVLOOM_{name.upper()}.")
        line = yaml.safe_dump({name: value}, allow_unicode=True, width=sys.maxsize).rstrip()
        print(f"{line}  # {format_size(value)}" if value and name in ("memory", "disk_size", "staging") else line)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps({"time": time, "level": record.levelname, "message": super().format(record)})


def _start_log(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if as_json else logging.Formatter(LOG_FORMAT))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
