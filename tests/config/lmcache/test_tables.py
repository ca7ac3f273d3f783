"""The tables of LMCache's names, and the tables in the manual that are generated from them."""

import re
from pathlib import Path

import pytest

from kvloom.config import SETTING_SPECS, load_settings, resolve_settings
from kvloom.config.lmcache import tables
from kvloom.config.lmcache.rules import Support

# By the heading in the manual: the table, and the prefix of its names that the manual leaves out.
TABLES = {
    "Keys": (tables.FILE_KEYS, ""),
    "Keys of `extra_config`": (tables.EXTRA_CONFIG_KEYS, tables.EXTRA_PREFIX),
    "Other variables": (tables.VARIABLES, ""),
    "Connector keys": (tables.CONNECTOR_KEYS, ""),
    "Flags of `server`": (tables.SERVER_FLAGS, ""),
    "Flags of `coordinator`": (tables.COORDINATOR_FLAGS, tables.COORDINATOR_PREFIX),
    "URL schemes": (tables.URL_SCHEMES, ""),
    "Types of `--l2-adapter`": (tables.L2_ADAPTER_TYPES, ""),
    "Keys of `--l2-adapter`": (tables.L2_ADAPTER_KEYS, ""),
}
TRANSLATED = (Support.MAPPED, Support.PART)
ONLY_NOTED = (Support.NOT_NEEDED, Support.UNSUPPORTED)


def describe(rule):
    """Return a rule as the manual's right-hand column has it."""
    parts = []
    if rule.support not in TRANSLATED:
        parts.append(rule.support)
    elif rule.setting:
        parts.append(f"`{rule.setting}`")
    if rule.text:
        parts.append(re.sub(r"\B'([\w.]+)'\B", r"`\1`", rule.text))  # a 'quoted' name becomes `code`
    description = ": ".join(parts)
    return description[0].upper() + description[1:]


def section(title):
    """Return the manual's section for a table. Names with the same description share a row."""
    rules, prefix = TABLES[title]
    names_by_description = {}
    for name, rule in rules.items():
        names_by_description.setdefault(describe(rule), []).append(f"`{name.removeprefix(prefix)}`")
    rows = [f"| {', '.join(names)} | {description} |" for description, names in names_by_description.items()]
    return "\n".join([f"### {title}", "", "| LMCache | kvloom |", "|---|---|", *rows, ""])


@pytest.mark.parametrize("title", TABLES)
def test_the_manual_has_each_table_as_the_code_has_it(title):
    page = (Path(__file__).parents[3] / "docs/reference/lmcache.md").read_text()
    assert f"{section(title)}\n" in f"{page}\n", f"docs/reference/lmcache.md should have:\n\n{section(title)}"


def test_every_name_maps_to_a_real_setting_or_says_why_not():
    for rules, _ in TABLES.values():
        for rule in rules.values():
            if rule.setting:
                assert rule.setting in SETTING_SPECS
            else:
                assert rule.text


def test_no_key_is_dropped_silently():
    without_key = load_settings({"memory": "1GiB"})
    for name, rule in (tables.FILE_KEYS | tables.EXTRA_CONFIG_KEYS).items():
        key, _, extra_key = name.replace("*", "x").partition(".")
        value = {extra_key: "7"} if extra_key else "7"
        try:
            settings, notes = resolve_settings({"memory": "1GiB", f"lmcache.{key}": value})
        except ValueError as error:
            if rule.support not in TRANSLATED:
                assert rule.support == Support.REFUSED
                assert rule.text in str(error)
            continue
        assert settings != without_key or notes, name
        if rule.support in ONLY_NOTED:
            assert f"is {rule.support}: {rule.text}" in notes[0]
