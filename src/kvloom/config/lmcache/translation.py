"""Applies the rules in `tables` to LMCache's options, and gives kvloom's settings.

A *native* setting is one that the user gave under kvloom's own name.

Invariants:
- An option that has a value ends in a setting, a note or an error, unless its name is given again with a higher
  precedence.
- A protective option takes effect or is an error. For those that belong in a tier's URL, the caller must run
  `tiers.check_protection` on the final settings.
- No note quotes a value, and no error quotes one that may be a credential.
"""

import contextlib
import dataclasses
import importlib.util
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from kvloom.config.lmcache import composite, sources, unknown_names, values
from kvloom.config.lmcache.composite import OptionReader
from kvloom.config.lmcache.rules import LMCacheOption, Precedence, Rule, Support, Translated, errors_naming, find_rule
from kvloom.config.lmcache.tables import EXTRA_PREFIX, MP_PREFIX, OPTION_RULES
from kvloom.config.settings import DAEMON_SETTINGS, SETTING_SPECS, list_directories
from kvloom.core import host

_SOCKET_SETTINGS = ("address", "listen")
# The optional package that a tier needs, by the start of its URL.
_TIER_PACKAGES = {"redis": "redis", "valkey": "redis", "s3": "obstore", "gs": "obstore", "az": "obstore"}


class Translation:
    """One translation of LMCache's options. Call `run` once, and then read `notes` and `options`.

    An inherited option may be meant for another program, so an error in one is sometimes reduced to a note: for a
    protective option if nothing is being started, and for any other if the user also gave native settings.
    """

    def __init__(self, *, serving: bool, has_native_settings: bool, is_starting: bool) -> None:
        """`serving` is true for a daemon. `is_starting` is false for a command that only looks for a running one."""
        self.notes: list[str] = []
        self.options: dict[str, LMCacheOption] = {}  # for each name, the option of highest precedence
        self._serving = serving
        self._has_native_settings = has_native_settings
        self._is_starting = is_starting
        self._settings: dict[str, Translated] = {}

    def run(
        self, options: Iterable[LMCacheOption], *, native: Collection[str], native_arguments: Collection[str]
    ) -> list[Translated]:
        """Return the settings that the options give, with parsed values.

        `options` are in order of rising precedence. `native` names the native settings, and `native_arguments` those
        of them that were given as a keyword or a flag.
        """
        for option in options:
            self._add_option(option)
        reader = OptionReader(self.options)
        self._add_autostart_flags(reader)

        for option in self.options.values():
            with self._reducing_errors(is_inherited=option.is_inherited, is_protective=_rule_of(option).is_protective):
                self._apply_rule(option)
        self._build_composite_settings(reader, native)

        self._drop_overridden(native, native_arguments)
        self._drop_without_effect(native)
        return list(self._settings.values())

    # Collecting the options

    def _add_option(self, option: LMCacheOption) -> None:
        rule = find_rule(option.name, OPTION_RULES)
        if rule is None:
            self._report_unknown(option)
            return
        if _has_no_value(option):
            return
        with self._reducing_errors(is_inherited=option.is_inherited, is_protective=rule.is_protective):
            if option.name == "extra_config":
                self._add_extra_config(option)
                return
            earlier = self.options.get(option.name)
            if earlier and earlier.precedence == option.precedence:
                raise ValueError(f"{option} is given twice")
            self.options[option.name] = option

    def _add_extra_config(self, extra_config: LMCacheOption) -> None:
        """Add each key of `extra_config` as an option of its own."""
        with errors_naming(extra_config):
            extras = values.parse_mapping(extra_config.value)
        for key, value in extras.items():
            written_name = f"{extra_config.written_name}.{key}"
            self._add_option(
                dataclasses.replace(extra_config, name=EXTRA_PREFIX + key, value=value, written_name=written_name)
            )

    def _add_autostart_flags(self, reader: OptionReader) -> None:
        """Add the flags of the server that the engine is to start, if any."""
        if not composite.is_autostart_on(reader):
            return
        server_args = reader.read(f"{MP_PREFIX}autostart.server_args")
        if not server_args:
            return
        with errors_naming(server_args):
            flags = sources.parse_server_args(server_args.value, where=f"in {server_args.written_name}")
        for flag in flags:
            self._add_option(flag)

    def _report_unknown(self, option: LMCacheOption) -> None:
        diagnosis = unknown_names.diagnose(option)
        if not diagnosis.is_error:
            self._add_note(option, diagnosis.message)
            return
        with self._reducing_errors(is_inherited=option.is_inherited, is_protective=diagnosis.is_protective):
            raise ValueError(f"{option} {diagnosis.message}")

    # Turning them into settings

    def _apply_rule(self, option: LMCacheOption) -> None:
        """Translate an option that stands alone. One that is a part of a composite setting is left for later."""
        rule = _rule_of(option)
        match rule.support:
            case Support.MAPPED:
                with errors_naming(option, _quote_value(option, rule.setting)):
                    converted = rule.convert(option.value)
                self._accept(Translated.from_converted(option, rule.setting, converted))
            case Support.REFUSED:
                if not values.is_off(option.value):
                    raise ValueError(f"{option} is unsupported: {rule.text}")
                self._add_note(option, "is not needed, as it is off")
            case Support.NOT_NEEDED | Support.UNSUPPORTED:
                self._add_note(option, f"is {rule.support}: {rule.text}")

    def _build_composite_settings(self, reader: OptionReader, native: Collection[str]) -> None:
        """Build each composite setting, and add a note for each part that none of them used."""
        self._run_builder(composite.build_disk, reader)
        self._run_builder(composite.build_remote, reader)
        self._run_builder(composite.build_l2_tiers, reader)
        self._run_builder(composite.build_layerwise, reader)
        self._run_builder(composite.build_http, reader)
        # A port only stands for a socket, so a native socket overrides it at any precedence.
        if not any(setting in native for setting in _SOCKET_SETTINGS):
            self._run_builder(composite.build_socket, reader)

        for option in self.options.values():
            rule = _rule_of(option)
            if rule.support == Support.PART and option not in reader.used:
                reason = f"it has no bearing on {rule.setting!r} beside the other names given"
                self._add_note(option, f"is not used: {reason}")

    def _run_builder(self, build: Callable[[OptionReader], list[Translated]], reader: OptionReader) -> None:
        num_used_before = len(reader.used)
        try:
            for translated in build(reader):
                self._accept(translated)
        except ValueError:
            # Any of the options that the builder read may be the cause.
            parts = reader.used[num_used_before:]
            is_inherited = any(part.is_inherited for part in parts)
            is_protective = any(_rule_of(part).is_protective for part in parts)
            with self._reducing_errors(is_inherited=is_inherited, is_protective=is_protective):
                raise

    def _accept(self, translated: Translated) -> None:
        """Parse and keep the value, if there is one, and add the note, if there is one."""
        source = translated.source
        if translated.value is not None:
            setting = translated.setting
            if setting == "address" and self._serving:
                setting = "listen"
            with errors_naming(source, _quote_value(source, setting)):
                value = SETTING_SPECS[setting]["parse"](translated.value)
            if source.is_inherited and self._has_native_settings and (reason := _reason_to_fail(setting, value)):
                raise ValueError(f"{source} {reason}")
            self._set(Translated(source, setting, value))
        if translated.note:
            self._add_note(source, translated.note)

    def _set(self, new: Translated) -> None:
        """Keep a setting's value. Of two options that set it, the one of higher rank wins."""
        setting = new.setting
        old = self._settings.get(setting)
        if old is None:
            self._settings[setting] = new
            return
        loser, winner = sorted((old, new), key=_rank)
        if loser.value != winner.value:
            if _rank(loser) == _rank(winner):
                raise ValueError(f"{loser.source} and {winner.source} contradict each other on {setting!r}")
            self._add_note(loser.source, f"is not used: {winner.source} sets {setting!r}")
        self._settings[setting] = winner

    # Fitting them to the native settings

    def _drop_overridden(self, native: Collection[str], native_arguments: Collection[str]) -> None:
        """Drop what native settings override. Only an argument of LMCache's beats a native variable or file key."""
        for setting in native:
            if setting in native_arguments or not self._is_from_arguments(setting):
                self._drop(setting, f"{setting!r} is set")
        # `--port` maps to 'listen' with no builder. Like any other port, it gives way to a native socket.
        for setting in _SOCKET_SETTINGS:
            if setting in native:
                self._drop("address", f"{setting!r} is set")
                self._drop("listen", f"{setting!r} is set")
        if not self._is_from_arguments("address"):
            for setting in DAEMON_SETTINGS:
                if setting in native:
                    self._drop("address", f"{setting!r} asks for a daemon of this cache's own")

    def _drop_without_effect(self, native: Collection[str]) -> None:
        """Drop the settings that mean nothing beside the others."""
        in_effect = {*native, *self._settings}
        if "address" in in_effect and not self._serving:
            for setting in DAEMON_SETTINGS:
                self._drop(setting, f"the running daemon has its own {setting!r}")
        if "fleet" not in native and "fleet" not in self._settings:
            for setting in ("fleet_listen", "fleet_advertise"):
                self._drop(setting, "a daemon has no peers without 'fleet'")

    def _is_from_arguments(self, setting: str) -> bool:
        translated = self._settings.get(setting)
        return translated is not None and translated.source.precedence == Precedence.ARGUMENTS

    def _drop(self, setting: str, reason: str) -> None:
        if translated := self._settings.pop(setting, None):
            self._add_note(translated.source, f"is not used: {reason}")

    # Notes and errors

    def _add_note(self, option: LMCacheOption, note: str) -> None:
        self.notes.append(f"{option} {note}")

    @contextlib.contextmanager
    def _reducing_errors(self, *, is_inherited: bool, is_protective: bool) -> Iterator[None]:
        """Turn a ValueError of the block into a note, in the cases that the class's docstring gives."""
        try:
            yield
        except ValueError as error:
            if is_protective and self._is_starting:  # nothing may start with less protection than was asked for
                raise
            can_go_on = is_protective or self._has_native_settings
            if not (is_inherited and can_go_on):
                raise
            self.notes.append(f"passed over, as it may be meant for another program: {error}")


def _rule_of(option: LMCacheOption) -> Rule:
    rule = find_rule(option.name, OPTION_RULES)
    assert rule, "an option with an unknown name is never kept"
    return rule


def _has_no_value(option: LMCacheOption) -> bool:
    if option.name == "blend_special_str":  # a separator may well be a space, or the word "none"
        return option.value in (None, "")
    return values.is_unset(option.value)


def _rank(translated: Translated) -> tuple[Precedence, bool]:
    """Return a key that sorts by precedence, and puts a fallback name below the others of its precedence."""
    return translated.source.precedence, not _rule_of(translated.source).is_fallback


def _quote_value(option: LMCacheOption, setting: str) -> str:
    """Return the option's value for an error message, or "" unless it is certainly no credential."""
    if setting not in SETTING_SPECS or SETTING_SPECS[setting]["secret"]:
        return ""
    if _rule_of(option).support != Support.MAPPED or sources.has_credentials([option]):
        return ""
    return reprlib.repr(option.value)


def _reason_to_fail(setting: str, value: Any) -> str | None:
    """Return why a valid value could still stop a program from starting on this machine, or None."""
    if setting == "blend_separator":
        return "needs a tokenizer, which may not be there; matches need no separator, but 'blend_separator' sets one"
    if setting == "memory" and value > host.available_memory():
        return "is more than this machine has free"
    if setting == "disk" and not all(_can_write_directory(Path(path)) for path in list_directories(value)):
        return "cannot be written"
    if setting in ("remote", "fleet"):
        for url_start, package in _TIER_PACKAGES.items():
            if value.startswith(url_start) and not importlib.util.find_spec(package):
                return f"needs the package {package}"
    return None


def _can_write_directory(directory: Path) -> bool:
    """Return whether this user can write into the directory, or can create it."""
    nearest_existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    return os.path.isdir(nearest_existing) and os.access(nearest_existing, os.W_OK | os.X_OK)
