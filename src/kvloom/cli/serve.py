"""The commands that take settings: `server`, `coordinator` and `config`."""

import dataclasses
import json
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
import yaml

from kvloom import host
from kvloom.cli.options import Json, with_settings
from kvloom.config import FIELDS, load_settings, shown
from kvloom.keys import LOSSY
from kvloom.values import format_size

DEFAULT_HTTP, COORDINATOR_HTTP = "127.0.0.1:8080", "127.0.0.1:9300"
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


@with_settings(*(name for name, field in FIELDS.items() if field["daemon"]), "chunk_size", "codec")
def server(
    config: Annotated[Path | None, typer.Option(help="A YAML or JSON file of settings.")] = None, **flags: object
) -> None:
    """Run a daemon that several engines and models share."""
    from kvloom.daemon.launch import serve

    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT)
    settings = load_settings(flags, config, serving=True)
    if settings.codec in LOSSY:
        raise ValueError(f"the lossy codec {settings.codec} is each client's own choice; set 'codec' there")
    listen = settings.listen or str(host.runtime_directory() / "server.sock")
    serve(dataclasses.replace(settings, listen=listen, http=settings.http or DEFAULT_HTTP))


@with_settings("fleet", "http", "http_key", "blend_probe_stride")
def coordinator(
    config: Annotated[Path | None, typer.Option(help="A YAML or JSON file of settings.")] = None, **flags: object
) -> None:
    """Tell routers, over HTTP, which nodes of a fleet hold a prompt."""
    import asyncio

    from kvloom.store.tiers.schemes import needing

    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT)
    settings = load_settings(flags, config, serving=True)
    if not settings.fleet or settings.http == "off":
        raise ValueError("a coordinator needs 'http', and the directory's URL in 'fleet', such as redis://127.0.0.1")
    with needing("a coordinator"):
        from kvloom.daemon.coordinator import coordinate

    asyncio.run(coordinate(settings, settings.http or COORDINATOR_HTTP))


@with_settings(*FIELDS)
def config(
    file: Annotated[Path | None, typer.Argument(help="A YAML or JSON file of settings.")] = None,
    as_json: Json = False,
    **flags: object,
) -> None:
    """Print the settings that follow from the file, the KVLOOM_ variables and the flags."""
    settings = shown(load_settings(flags, file))
    if settings["address"]:  # the daemon there has its own
        settings |= {name: None for name, field in FIELDS.items() if field["daemon"]}
    if as_json:
        print(json.dumps(settings, indent=2))
        return
    for name, value in settings.items():
        line = yaml.safe_dump({name: value}, allow_unicode=True, width=sys.maxsize).rstrip()
        print(f"{line}  # {format_size(value)}" if value and name in ("memory", "disk_size", "staging") else line)
