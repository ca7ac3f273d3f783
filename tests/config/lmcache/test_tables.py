import re
from pathlib import Path

import pytest

from kvloom.config import FIELDS, load_settings, resolve
from kvloom.config.lmcache import flags, keys, stores
from kvloom.config.lmcache.rules import MAPPED, PART, REFUSED, UNNEEDED, UNSUPPORTED

TABLES = {
    "Keys": (keys.KEYS, ""),
    "Keys of `extra_config`": (keys.EXTRA_KEYS, keys.EXTRA),
    "Other variables": (keys.VARIABLES, ""),
    "Connector keys": (keys.CONNECTOR_KEYS, ""),
    "Flags of `server`": (flags.SERVER_FLAGS, ""),
    "Flags of `coordinator`": (flags.COORDINATOR_FLAGS, flags.COORDINATOR),
    "URL schemes": (stores.SCHEMES, ""),
    "Types of `--l2-adapter`": (stores.ADAPTERS, ""),
    "Keys of `--l2-adapter`": (stores.ADAPTER_KEYS, ""),
}


def section(title):
    """As the manual has it."""
    rules, prefix = TABLES[title]
    rows = {}
    for name, rule in rules.items():
        lead = (rule.setting and f"`{rule.setting}`") if rule.verdict in (MAPPED, PART) else rule.verdict.capitalize()
        says = ": ".join(filter(None, (lead, re.sub(r"\B'([\w.]+)'\B", r"`\1`", rule.text))))
        rows.setdefault(says, []).append(f"`{name.removeprefix(prefix)}`")
    lines = [f"| {', '.join(names)} | {says[0].upper()}{says[1:]} |" for says, names in rows.items()]
    return "\n".join([f"### {title}", "", "| LMCache | kvloom |", "|---|---|", *lines, ""])


@pytest.mark.parametrize("title", TABLES)
def test_the_manual_has_each_table_as_the_code_has_it(title):
    page = (Path(__file__).parents[3] / "docs/reference/lmcache.md").read_text()
    assert f"{section(title)}\n" in f"{page}\n", f"docs/reference/lmcache.md should have:\n\n{section(title)}"


def test_every_name_maps_to_a_real_setting_or_says_why_not():
    for rule in (rule for rules, _ in TABLES.values() for rule in rules.values()):
        assert rule.setting in FIELDS if rule.setting else rule.text


def test_no_key_is_dropped_silently():
    plain = load_settings({"memory": "1GiB"})
    for name, rule in (keys.KEYS | keys.EXTRA_KEYS).items():
        key, _, extra = name.replace("*", "x").partition(".")
        try:
            settings, notes = resolve({"memory": "1GiB", f"lmcache.{key}": {extra: "7"} if extra else "7"})
        except ValueError as error:
            assert rule.verdict in (MAPPED, PART) or (rule.verdict == REFUSED and rule.text in str(error))
        else:
            assert settings != plain or notes, name
            assert rule.verdict not in (UNNEEDED, UNSUPPORTED) or f"is {rule.verdict}: {rule.text}" in notes[0]
