"""From LMCache's names to settings.

Invariant: a name that has a value ends in a setting, a note or an error, unless a higher level gives it again.
A protective name takes effect or is an error: `safety` checks those that make up a tier's URL.
No note holds a value, and no error one that may be a credential.
"""

import contextlib
import dataclasses
import importlib.util
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kvloom.config.lmcache import combined, convert, sources, unknown
from kvloom.config.lmcache.combined import COMBINERS, MP, Parts, Result, autostarts, blaming
from kvloom.config.lmcache.flags import COORDINATOR_FLAGS, SERVER_FLAGS
from kvloom.config.lmcache.keys import CONNECTOR_KEYS, EXTRA, EXTRA_KEYS, KEYS, VARIABLES
from kvloom.config.lmcache.rules import MAPPED, PART, REFUSED, Given, Level, Noted, Rule, find
from kvloom.core import host

RULES = KEYS | EXTRA_KEYS | VARIABLES | CONNECTOR_KEYS | SERVER_FLAGS | COORDINATOR_FLAGS
_PACKAGES = {"redis": "redis", "valkey": "redis", "s3": "obstore", "gs": "obstore", "az": "obstore"}


class Translation:
    """`fields` describes kvloom's settings.

    If `lenient`, what is wrong with an ambient name is only a note, unless that name is protective. Protective names
    matter only if something is `starting`, and not to a command that looks for a running daemon.
    """

    def __init__(self, fields: Mapping[str, Mapping[str, Any]], serving: bool, lenient: bool, starting: bool) -> None:
        self.notes: list[str] = []
        self.given: dict[str, Given] = {}  # of each name, the one at the highest level
        self._fields = fields
        self._serving = serving
        self._lenient = lenient
        self._starting = starting
        self._results: dict[str, Result] = {}

    def run(self, given: Iterable[Given], ours: Mapping[str, bool]) -> dict[str, tuple[object, Given]]:
        """Parsed values, and where each came from.

        `given` goes from the lowest level up. `ours` says, for each setting that is given under our own name,
        whether that was in the arguments.
        """
        for one in given:
            self._add(one)
        parts = Parts(self.given)
        if autostarts(parts) and (line := parts.take(f"{MP}autostart.server_args")):
            with blaming(line):
                flags = sources.server_flags(line.value, f"in {line.written}")
            for one in flags:
                self._add(one)
        for one in self.given.values():
            with self._tolerating(one.ambient, _rule(one).protects):
                self._apply(one, _rule(one))
        # A port only stands in for a socket, so it gives way at any level.
        for combine in COMBINERS if ours.keys() & {"address", "listen"} else (*COMBINERS, combined.address):
            start = len(parts.read)
            try:
                for result in list(combine(parts)):
                    self._offer(result)
            except ValueError:
                read = parts.read[start:]
                with self._tolerating(any(one.ambient for one in read), any(_rule(one).protects for one in read)):
                    raise
        for one in self.given.values():
            if (rule := _rule(one)).verdict == PART and one not in parts.read:
                self._note(one, f"is not used: it has no bearing on {rule.setting!r} beside the other names given")
        self._give_way(ours)
        return {setting: (result.value, result.source) for setting, result in self._results.items()}

    @contextlib.contextmanager
    def _tolerating(self, ambient: bool, protects: bool) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            tolerated = not self._starting if protects else self._lenient
            if not (ambient and tolerated):
                raise
            self.notes.append(f"passed over, as it may be meant for another program: {error}")

    def _add(self, one: Given) -> None:
        if not (rule := find(one.name, RULES)):
            self._unknown(one)
            return
        if one.value in (None, "") or (convert.is_unset(one.value) and one.name != "blend_special_str"):
            return
        with self._tolerating(one.ambient, rule.protects):
            if one.name == "extra_config":
                with blaming(one):
                    extras = convert.mapping(one.value)
                for name, value in extras.items():
                    self._add(dataclasses.replace(one, name=EXTRA + name, value=value, written=f"{one.written}.{name}"))
            elif (other := self.given.get(one.name)) and other.level == one.level:
                raise ValueError(f"{one} is given twice")
            else:
                self.given[one.name] = one

    def _unknown(self, one: Given) -> None:
        verdict = unknown.judge(one, self._fields)
        if not verdict.is_error:
            self._note(one, verdict.text)
            return
        with self._tolerating(one.ambient, verdict.protects):
            raise ValueError(f"{one} {verdict.text}")

    def _apply(self, one: Given, rule: Rule) -> None:
        if rule.verdict == MAPPED:
            with blaming(one, self._quoted(rule.setting, one)):
                value = rule.convert(one.value)
            self._offer(Result(rule.setting, value, one))
        elif rule.verdict == REFUSED:
            if not convert.is_off(one.value):
                raise ValueError(f"{one} is unsupported: {rule.text}")
            self._note(one, "is not needed, as it is off")
        elif rule.verdict != PART:
            self._note(one, f"is {rule.verdict}: {rule.text}")

    def _offer(self, result: Result) -> None:
        setting, value, source = result
        value, note = value if isinstance(value, Noted) else (value, "")
        if value is not None:
            setting = "listen" if setting == "address" and self._serving else setting
            with blaming(source, self._quoted(setting, source)):
                value = self._fields[setting]["parse"](value)
            if source.ambient and self._lenient and (why := _out_of_reach(setting, value)):
                raise ValueError(f"{source} {why}")
            self._keep(Result(setting, value, source))
        if note:
            self._note(source, note)

    def _keep(self, result: Result) -> None:
        def rank(one: Result) -> tuple[int, bool]:
            return one.source.level, not _rule(one.source).yields

        lower, higher = sorted((self._results.get(result.setting, result), result), key=rank)
        if lower.value != higher.value:
            if rank(lower) == rank(higher):
                raise ValueError(f"{lower.source} and {higher.source} contradict each other on {result.setting!r}")
            self._note(lower.source, f"is not used: {higher.source} sets {result.setting!r}")
        self._results[result.setting] = higher

    def _give_way(self, ours: Mapping[str, bool]) -> None:
        def drop(setting: str, why: str) -> None:
            if result := self._results.pop(setting, None):
                self._note(result.source, f"is not used: {why}")

        for setting, in_arguments in ours.items():
            result = self._results.get(setting)
            if in_arguments or (result and result.source.level < Level.ARGUMENTS):
                drop(setting, f"{setting!r} is set")
        for setting in ours.keys() & {"address", "listen"}:  # for `--port`
            drop("address", f"{setting!r} is set")
            drop("listen", f"{setting!r} is set")
        daemons = [name for name, field in self._fields.items() if field["daemon"]]
        if (address := self._results.get("address")) and address.source.level < Level.ARGUMENTS:
            for setting in (name for name in daemons if name in ours):
                drop("address", f"{setting!r} asks for a daemon of this cache's own")
        if not self._serving and ("address" in ours or "address" in self._results):
            for setting in daemons:
                drop(setting, f"the running daemon has its own {setting!r}")
        if "fleet" not in ours and "fleet" not in self._results:
            for setting in ("fleet_listen", "fleet_advertise"):
                drop(setting, "a daemon has no peers without 'fleet'")

    def _quoted(self, setting: str, one: Given) -> str:
        plain = setting in self._fields and not self._fields[setting]["secret"] and _rule(one).verdict == MAPPED
        return f" {reprlib.repr(one.value)}" if plain and not sources.has_credentials([one]) else ""

    def _note(self, one: Given, text: str) -> None:
        self.notes.append(f"{one} {text}")


def _rule(one: Given) -> Rule:
    rule = find(one.name, RULES)
    assert rule, "unknown names are not kept"
    return rule


def _out_of_reach(setting: str, value: Any) -> str | None:
    """Why this could stop a program from starting."""
    if setting == "blend_separator":
        return "needs a tokenizer, which may not be there; matches need no separator, but 'blend_separator' sets one"
    if setting == "memory" and value > host.available_memory():
        return "is more than this machine has free"
    if setting == "disk":
        nearest = next(path for path in (Path(value), *Path(value).parents) if os.path.lexists(path))
        return None if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK) else "cannot be written"
    for start, package in _PACKAGES.items():
        if setting in ("remote", "fleet") and value.startswith(start) and not importlib.util.find_spec(package):
            return f"needs the package {package}"
    return None
