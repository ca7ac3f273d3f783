"""From LMCache's names to settings.

Invariant: a name that has a value ends in a setting, a note or an error, unless a higher level gives it again.
No note holds a value, and no error one that may be a credential.
"""

import contextlib
import dataclasses
import difflib
import importlib.util
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kvloom import host
from kvloom.compat import convert, sources
from kvloom.compat.combined import COMBINERS, MP, Parts, Result, autostarts, blaming
from kvloom.compat.flags import COORDINATOR_FLAGS, SERVER_FLAGS
from kvloom.compat.keys import CONNECTOR_KEYS, EXTRA, EXTRA_KEYS, KEYS, VARIABLES
from kvloom.compat.rules import MAPPED, PART, REFUSED, Given, Level, Noted, Rule, find
from kvloom.values import did_you_mean

RULES = KEYS | EXTRA_KEYS | VARIABLES | CONNECTOR_KEYS | SERVER_FLAGS | COORDINATOR_FLAGS
_PACKAGES = {"redis": "redis", "valkey": "redis", "s3": "obstore", "gs": "obstore", "az": "obstore"}


class Translation:
    """`fields` describes kvloom's settings. If `lenient`, what is wrong with an ambient name is only a note."""

    def __init__(self, fields: Mapping[str, Mapping[str, Any]], serving: bool, lenient: bool) -> None:
        self.notes: list[str] = []
        self._fields, self._serving, self._lenient = fields, serving, lenient
        self._given: dict[str, Given] = {}
        self._results: dict[str, Result] = {}

    def run(self, given: Iterable[Given], ours: Mapping[str, bool]) -> dict[str, tuple[object, Given]]:
        """Parsed values, and where each came from.

        `given` goes from the lowest level up. `ours` says, for each setting that is given under our own name,
        whether that was in the arguments.
        """
        for one in given:
            self._add(one)
        parts = Parts(self._given)
        if autostarts(parts) and (line := parts.take(f"{MP}autostart.server_args")):
            with blaming(line):
                flags = sources.server_flags(line.value, f"in {line.written}")
            for one in flags:
                self._add(one)
        for one in self._given.values():
            with self.tolerating(one.ambient):
                self._apply(one, _rule(one))
        for combine in COMBINERS:
            start = len(parts.read)
            try:
                for result in list(combine(parts)):
                    self._offer(result)
            except ValueError:
                with self.tolerating(ambient=any(one.ambient for one in parts.read[start:])):
                    raise
        for one in self._given.values():
            if (rule := _rule(one)).verdict == PART and one not in parts.read:
                self._note(one, f"is not used: it has no bearing on {rule.setting!r} beside the other names given")
        self._give_way(ours)
        return {setting: (result.value, result.source) for setting, result in self._results.items()}

    @contextlib.contextmanager
    def tolerating(self, ambient: bool) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if not (ambient and self._lenient):
                raise
            self.notes.append(f"passed over, as kvloom has settings of its own: {error}")

    def _add(self, one: Given) -> None:
        with self.tolerating(one.ambient):
            if not find(one.name, RULES):
                self._unknown(one)
            elif one.value in (None, "") or (convert.is_unset(one.value) and one.name != "blend_special_str"):
                return
            elif one.name == "extra_config":
                with blaming(one):
                    extras = convert.mapping(one.value)
                for name, value in extras.items():
                    self._add(dataclasses.replace(one, name=EXTRA + name, value=value, written=f"{one.written}.{name}"))
            elif (other := self._given.get(one.name)) and other.level == one.level:
                raise ValueError(f"{one} is given twice")
            else:
                self._given[one.name] = one

    def _unknown(self, one: Given) -> None:
        """Variables and `extra_config` may hold any name, so there only one that is near a real one is a typo."""
        name, free = one.name, True
        if name.startswith(EXTRA):
            name, known = name.removeprefix(EXTRA), [key.removeprefix(EXTRA) for key in EXTRA_KEYS]
        elif one.level == Level.VARIABLES:
            keys = [*KEYS, *(key.removeprefix(sources.PREFIX).lower() for key in VARIABLES)]
            if near := difflib.get_close_matches(name[:100], keys, n=1, cutoff=0.8):
                raise ValueError(f"{one} is unknown; did you mean {sources.spelled(near[0], variable=True)!r}?")
            known = []
        elif one.level == Level.FILE:
            known, free = [*KEYS, *self._fields], False
        elif name.startswith("--"):
            known, free = list(SERVER_FLAGS), False
        else:
            name, free = one.written.lower(), False
            known = [*CONNECTOR_KEYS, *(sources.spelled(key, variable=False) for key in KEYS)]
        if difflib.get_close_matches(name[:100], known, n=1, cutoff=0.8 if free else 0.5):
            raise ValueError(f"{one} is unknown; {did_you_mean(name, known)}")
        if not free:
            raise ValueError(f"{one} is unknown, and no name is near it")
        self._note(one, "is unknown, and not used")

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
        # A port only stands in for a socket, so it gives way at any level.
        for setting in ours.keys() & {"address", "listen"}:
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
