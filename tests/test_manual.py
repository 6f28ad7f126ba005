"""The manual says what the code does."""

import dataclasses
import inspect
import re
from importlib import import_module

import pytest

import gpumagic
from gpumagic._ipython import parsers
from gpumagic._measure.machine import Settings
from tests.kernels import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*)\n((?:(?!^## ).*\n)*)", REFERENCE, re.MULTILINE))
ON_A_CLUSTER = "`--dask` and `--client NAME`"


def flags_in(text):
    return set(re.findall(r"`(--?[a-z][a-z-]*(?: [A-Z]+)?)`", text))


@pytest.mark.parametrize("parser", [parsers.CELL, parsers.LINE, parsers.RESET], ids=lambda parser: parser.prog)
def test_the_flags_are_the_parsers(parser):
    flags = {" ".join(filter(None, (flag, one.metavar))) for flag, one in parser._option_string_actions.items()}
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
    defaults = dataclasses.asdict(Settings())
    assert {name: text.replace(",", "") for name, text in documented.items()} == {
        name: str(value) for name, value in defaults.items()
    }


@pytest.mark.parametrize("name", gpumagic.__all__)
def test_the_public_names_and_their_arguments(name):
    value = getattr(gpumagic, name)
    if inspect.isclass(value) and issubclass(value, Exception):
        assert f"| `{name}` |" in SECTIONS["Python"]
    else:
        (arguments,) = re.findall(rf"`{name}\((.*?)\)`", SECTIONS["Python"])
        assert re.findall(r"\w+", arguments) == list(inspect.signature(value).parameters)


def test_each_documented_field_exists():
    modules = (import_module(f"gpumagic._records.{file.stem}") for file in ROOT.glob("gpumagic/_records/[a-z]*.py"))
    records = [one for module in modules for one in vars(module).values() if dataclasses.is_dataclass(one)]
    known = {name for record in records for name in (*dir(record), *record.__dataclass_fields__)}
    rows = SECTIONS["Records"].partition("| record | fields |")[2].partition("\n\n")[0].splitlines()
    documented = {name for row in rows[2:] for name in re.findall(r"`([a-z_]+)`", row.split("|")[2])}
    assert len(documented) > 50
    assert documented <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], path
