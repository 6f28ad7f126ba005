"""The Python interface, and the records' three forms."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest

import gpumagic
from gpumagic._core.units import parse_size
from tests.support.kernels import MIB, kernel_environment


def test_a_script_needs_no_ipython(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import sys, gpumagic
from gpumagic._simulator import arrays as cp
model = cp.empty(2**24, 'u1')
with gpumagic.measure(lines=True) as measured:
    batch = cp.empty(2**22, 'u1')
print(measured.report, gpumagic.reset('model'), gpumagic.history(), sep='\\n')
assert 'IPython' not in sys.modules and 'model' not in globals()
""")
    environment = kernel_environment({"GPUMAGIC_SIMULATE": str(tmp_path / "gpu")})
    shown = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, check=True).stdout
    for words in ("+4 MiB  batch", "6      batch = cp.empty", "gave back 16 MiB", "<module>, script.py:5"):
        assert words in shown


def test_the_public_surface():
    public = {name for name in dir(gpumagic) if not name.startswith("_") and "ipython" not in name}
    assert public == set(gpumagic.__all__)
    assert all(issubclass(error, gpumagic.GpuMagicError) for error in (gpumagic.BudgetExceeded, gpumagic.Refused))


def test_a_block_that_raises_keeps_its_error_and_gets_its_report(mib):
    with pytest.raises(ZeroDivisionError), gpumagic.measure(budget=1) as measured:
        mib(4).size / 0
    assert measured.report.gpus[0].peak_live_bytes == 4 * MIB
    assert measured.report.budget.exceeded


def test_a_budget_raises(mib):
    with gpumagic.measure(budget="4 MiB"):
        mib(4)
    with pytest.raises(gpumagic.BudgetExceeded, match="peaked at 5 MiB"), gpumagic.measure(budget=4 * MIB):
        mib(5)


def test_a_fault_of_ours_costs_one_warning(mib, monkeypatch):
    with pytest.warns(RuntimeWarning, match="could not finish measuring") as caught, gpumagic.measure() as measured:
        monkeypatch.setattr("gpumagic._profile.measurement.take_raw_snapshot", lambda *_: 1 / 0)
    assert (len(caught), measured.report) == (1, None)


def test_a_local_variable_cannot_be_reset(mib):
    local = mib(1)
    with pytest.raises(gpumagic.GpuMagicError, match="local to a function"):
        gpumagic.reset("local")
    with pytest.raises(gpumagic.GpuMagicError, match="by name"):
        gpumagic.reset(local)


@pytest.mark.parametrize(
    "arguments", [{"top": -1}, {"top": "3"}, {"budget": -1}, {"budget": float("nan")}, {"budget": "x"}]
)
def test_bad_arguments_fail_before_the_block(arguments):
    with pytest.raises(gpumagic.GpuMagicError):
        gpumagic.measure(**arguments)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GiB", 2**31),
        ("2 gib", 2**31),
        ("2Gi", 2**31),
        ("2gb", 2 * 10**9),
        (" 1.5 MB ", 1_500_000),
        (".5kib", 512),
        ("7 bytes", 7),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("2G", "2GiB or 2GB"),
        ("2048", "2048MiB"),
        ("1,5GB", "thousands or decimals"),
        ("1,024 MiB", "thousands or decimals"),
        ("-1GB", "not a size"),
        ("9" * 10**6, "not a size"),
    ],
    ids=range(6),
)
def test_unclear_sizes_say_why(text, words):
    with pytest.raises(gpumagic.GpuMagicError, match=words):
        parse_size(text)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.styles, self.text = set(), "", ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.styles += ";" + dict(attributes).get("style", "")

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def results(mib):
    with gpumagic.measure(lines=True, top=2) as measured:
        held = {"<script>alert(1)</script>\x1b[2J": mib(8), "b": mib(1)}  # noqa: F841
        second, third, fourth = mib(4), mib(2), mib(1)  # noqa: F841
    return [measured.report, gpumagic.snapshot(), gpumagic.reset(dry_run=True), gpumagic.history()]


def test_records_are_frozen_plain_data(results):
    for result in results:
        data = result.to_dict()
        assert json.loads(json.dumps(data)) == data
        assert data["schema_version"] == 1
        with pytest.raises(AttributeError):
            result.top = 3


def test_html_survives_an_untrusted_notebook_and_any_theme(results):
    for result in results:
        page = Page(result._repr_html_())
        assert page.tags <= {"div", "span", "b", "em", "code", "table", "tr", "th", "td", "details", "summary", "wbr"}
        assert ";color" not in page.styles
        assert "var(" not in page.styles
        assert "\x1b" not in result.to_text()
    assert "held['<script>" in Page(results[0].to_html()).text


def test_rows_past_the_top_are_summed(results):
    assert "+3 MiB  2 more" in results[0].to_text()
    assert len(results[0].gpus[0].changes) == 5


def test_the_history_loads_into_pandas(results):
    pandas = pytest.importorskip("pandas")
    assert pandas.DataFrame(gpumagic.history())["peak_live_bytes"].tolist() == [16 * MIB]


def test_a_saved_tour_runs_on_the_simulated_gpu_and_gives_plain_data(tmp_path):
    program = (
        "from gpumagic._simulator import arrays as cp\n"
        "import gpumagic, json\n"
        "a = cp.ones(2**20, 'u1'); cp.empty(2**21, 'u1')\n"
        "data = gpumagic.snapshot().to_dict(); print(json.dumps([data, repr(data)]))"
    )
    environment = kernel_environment({"GPUMAGIC_SIMULATE": str(tmp_path)})
    data, spelled = json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment))
    assert spelled == repr(data)
    first, cache, _ = data["gpus"][0]["rows"]
    assert (first["name"], first["kind"], first["size_bytes"]) == ("a", "variable", MIB)
    assert (first["detail"], cache["advice"]) == ("simulated uint8 (1048576,)", "`%gpureset` gives this back")
