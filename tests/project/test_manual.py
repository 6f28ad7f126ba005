"""The manual says what the code does."""

import dataclasses
import inspect
import json
import re
from importlib import import_module

import pytest

import gpumagic
from gpumagic._ipython import parsers
from gpumagic._ipython.magics import GpuMagics
from tests.support.kernels import ROOT
from tests.support.snippets import PAGES

REFERENCE = (ROOT / "docs/reference.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*)\n((?:(?!^## ).*\n)*)", REFERENCE, re.MULTILINE))
ON_A_CLUSTER = "`--dask` and `--client NAME`"
# These only steer the text and HTML forms, so the manual need not list them.
FOR_DISPLAY = {"top", "suggests_parking"}


def flags_in(text):
    return set(re.findall(r"`(--?[a-z][a-z-]*(?: [A-Z]+)?)`", text))


@pytest.mark.parametrize("parser", [parsers.CELL, parsers.LINE, parsers.RESET], ids=lambda parser: parser.prog)
def test_the_flags_are_the_parsers(parser):
    flags = {" ".join(filter(None, (flag, action.metavar))) for flag, action in parser._option_string_actions.items()}
    documented = flags_in(SECTIONS[f"`{parser.prog}`"]) | flags_in(ON_A_CLUSTER)
    assert flags <= documented
    assert {flag.split()[0] for flag in documented} == set(parser._option_string_actions)


def test_the_magics_and_their_actions(shell):
    magics = shell.magics_manager.registry["GpuMagics"].magics
    names = {*(f"%{name}" for name in magics["line"]), *(f"%%{name}" for name in magics["cell"])}
    assert set(re.findall(r"`(%+gpu\w+)", REFERENCE)) == names
    (action,) = parsers.LINE._get_positional_actions()
    assert set(re.findall(r"`%gpumem ([a-z]+)", SECTIONS["`%gpumem`"])) == set(action.choices)


def test_the_settings_and_their_defaults():
    documented = dict(re.findall(r"^\| `(\w+)` \| (\S+) \|", SECTIONS["Settings"], re.MULTILINE))
    traits = GpuMagics.class_traits(config=True)
    assert {name: text.replace(",", "").replace("never", "0.0") for name, text in documented.items()} == {
        name: str(trait.default_value) for name, trait in traits.items()
    }


@pytest.mark.parametrize("name", gpumagic.__all__)
def test_the_public_names_and_their_arguments(name):
    value = getattr(gpumagic, name)
    if inspect.isclass(value) and issubclass(value, Exception):
        assert f"| `{name}` |" in SECTIONS["Python"]
        assert issubclass(value, gpumagic.GpuMagicError)
    else:
        (arguments,) = re.findall(rf"`{name}\((.*?)\)`", SECTIONS["Python"])
        parameters = inspect.signature(value).parameters.values()
        bare = [parameter.replace(annotation=parameter.empty, default=parameter.empty) for parameter in parameters]
        assert f"({arguments})" == str(inspect.Signature(bare))


def lists_of_fields(text):
    """One for the record of a row, and one for each record that the row describes within it."""
    outer, _, each = re.sub(r"\(.*?\)", "", text).partition("each with")
    lists = [set(re.findall(r"`([a-z_]+)`", part)) for part in (outer, each, *re.findall(r"\(.*?\)", text))]
    return list(filter(None, lists))


def test_each_documented_record_has_just_those_fields():
    modules = (import_module(f"gpumagic._records.{file.stem}") for file in ROOT.glob("gpumagic/_records/[a-z]*.py"))
    records = [value for module in modules for value in vars(module).values() if dataclasses.is_dataclass(value)]
    known = [set(record.__dataclass_fields__) - FOR_DISPLAY for record in records]
    table = SECTIONS["Records"].partition("| record | fields |")[2].partition("\n\n")[0]
    rows = {name: lists_of_fields(text) for name, text in re.findall(r"^\| (.*) \| (.*) \|$", table, re.MULTILINE)[1:]}
    # It is described by how it differs from a row.
    rows["change"][0] ^= rows["row"][0]
    assert len(rows) > 15
    for name, lists in rows.items():
        assert lists, name
        for fields in lists:
            assert fields - FOR_DISPLAY in known, name


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_use_flags_that_exist(path):
    """Most of them run only on a GPU."""
    by_magic = {parser.prog: parser for parser in (parsers.CELL, parsers.LINE, parsers.RESET)}
    code = "\n".join(
        "".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"
    )
    calls = re.findall(r"^(%%?gpumem|%gpureset)\b(.*)", code, re.MULTILINE)
    assert calls or "gpumagic ps" in code
    for magic, line in calls:
        assert set(re.findall(r" (--?[a-z][a-z-]*)", line)) <= set(by_magic[magic]._option_string_actions), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path
