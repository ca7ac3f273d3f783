"""`kvloom server` and `kvloom coordinator`, and `kvloom config`, which prints the settings that they would run with."""

import asyncio
import dataclasses
import json
import logging
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from kvloom.cli.options import ConfigFileFlag, JsonFlag, pop_lmcache_flags, with_setting_flags
from kvloom.config import DAEMON_SETTINGS, SETTING_SPECS, load_settings, redacted_settings, resolve_settings
from kvloom.config.lmcache.tables import COORDINATOR_FLAGS, SERVER_FLAGS
from kvloom.config.lmcache.values import socket_for_port
from kvloom.core.keys import LOSSY_CODECS
from kvloom.core.parsing import format_size, parse_size
from kvloom.core.urls import REDACTED

DEFAULT_SERVER_HTTP = "127.0.0.1:8080"
DEFAULT_COORDINATOR_HTTP = "127.0.0.1:9300"
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"

JsonLogFlag = Annotated[bool, typer.Option("--json", help="Log one JSON object per line.")]


@with_setting_flags(*DAEMON_SETTINGS, "chunk_size", "codec", "ttl", lmcache_flags=SERVER_FLAGS)
def server(config: ConfigFileFlag = None, as_json: JsonLogFlag = False, **flags: object) -> None:
    """Run a KV cache daemon that several engines and models share. Also takes the flags of `lmcache server`."""
    from kvloom.daemon.launch import serve

    _start_logging(as_json=as_json)
    lmcache_flags = pop_lmcache_flags(flags, SERVER_FLAGS)
    settings = load_settings(flags, config, serving=True, lmcache_flags=lmcache_flags)
    if settings.codec in LOSSY_CODECS:
        raise ValueError(f"the lossy codec {settings.codec} is each client's own choice; set 'codec' there")
    listen = settings.listen or socket_for_port()  # where an engine with LMCache's default port looks
    http = settings.http or DEFAULT_SERVER_HTTP
    serve(dataclasses.replace(settings, listen=listen, http=http))


@with_setting_flags("fleet", "http", "http_key", "blend_probe_stride", lmcache_flags=COORDINATOR_FLAGS)
def coordinator(config: ConfigFileFlag = None, as_json: JsonLogFlag = False, **flags: object) -> None:
    """Serve KV-aware routing: tell routers over HTTP which nodes have a prompt cached. Also takes LMCache's flags."""
    from kvloom.store.tiers.schemes import explain_missing_package

    _start_logging(as_json=as_json)
    lmcache_flags = pop_lmcache_flags(flags, COORDINATOR_FLAGS)
    settings = load_settings(flags, config, serving=True, lmcache_flags=lmcache_flags)
    if not settings.fleet or settings.http == "off":
        raise ValueError("a coordinator needs 'http', and the directory's URL in 'fleet', such as redis://127.0.0.1")
    with explain_missing_package("a coordinator"):  # it imports the optional Redis client
        from kvloom.daemon.coordinator import run_coordinator

    asyncio.run(run_coordinator(settings, settings.http or DEFAULT_COORDINATOR_HTTP))


@with_setting_flags(*SETTING_SPECS, lmcache_flags=SERVER_FLAGS)
def print_config(
    file: Annotated[Path | None, typer.Argument(help="A YAML or JSON file of settings.")] = None,
    as_json: JsonFlag = False,
    **flags: object,
) -> None:
    """Print the effective settings from a file, the environment and the flags, under kvloom's or LMCache's names."""
    lmcache_flags = pop_lmcache_flags(flags, SERVER_FLAGS)
    settings, notes = resolve_settings(flags, file, lmcache_flags=lmcache_flags)
    for note in notes:
        comment = "# " + " ".join(note.splitlines())
        print(comment, file=sys.stderr if as_json else sys.stdout)  # JSON has no comments

    values = redacted_settings(settings)
    if settings.address:  # the daemon there has its own, so the defaults would mislead
        values |= dict.fromkeys(DAEMON_SETTINGS)
    if as_json:
        print(json.dumps(values, indent=2))
    else:
        _print_as_yaml(values)


def _print_as_yaml(values: dict[str, Any]) -> None:
    """Print a settings file that reads back as the same settings, but for the hidden credentials."""
    for name, value in values.items():
        if SETTING_SPECS[name]["secret"] and REDACTED in str(value):
            print(f"# Write the credentials in the place of {REDACTED}, or give KVLOOM_{name.upper()}.")
        line = yaml.safe_dump({name: value}, allow_unicode=True, width=sys.maxsize).rstrip()
        if value and SETTING_SPECS[name]["parse"] is parse_size:
            line += f"  # {format_size(value)}"
        print(line)


class _JsonLogFormatter(logging.Formatter):
    """Formats a log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps({"time": time, "level": record.levelname, "message": super().format(record)})


def _start_logging(*, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLogFormatter() if as_json else logging.Formatter(LOG_FORMAT))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
