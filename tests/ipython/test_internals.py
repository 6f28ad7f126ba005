"""The check, at loading, of the private parts of IPython and ipykernel that the extension relies on."""

import asyncio
import warnings

import IPython
import pytest
from IPython.core.interactiveshell import InteractiveShell

from gpumagic._ipython.extension import load


def warnings_of_loading(shell):
    shell.extension_manager.unload_extension("gpumagic")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        shell.run_line_magic("load_ext", "gpumagic")
    return [str(warning.message) for warning in caught]


def missing_at_loading(shell):
    (warning,) = warnings_of_loading(shell)
    assert f"IPython {IPython.__version__}" in warning
    return warning.partition("does not have: ")[2].partition(". ")[0].split(", ")


def test_this_ipython_has_everything(shell):
    assert warnings_of_loading(shell) == []


def test_the_check_runs_no_property(shell, monkeypatch):
    """IPython's own `debugger_cls` imports pdb, which would slow loading."""
    reads = []
    monkeypatch.setattr(type(shell.InteractiveTB), "debugger_cls", property(reads.append), raising=False)
    assert warnings_of_loading(shell) == []
    assert reads == []


def test_one_warning_names_all_that_is_missing_and_loading_goes_on(shell, monkeypatch):
    monkeypatch.delattr(InteractiveShell, "safe_execfile_ipy")
    monkeypatch.delattr(shell.SyntaxTB, "last_syntax_error")
    assert missing_at_loading(shell) == ["InteractiveShell.safe_execfile_ipy", "shell.SyntaxTB.last_syntax_error"]
    assert "+4 MiB  a" in shell.run("%%gpumem\na = mib(4)")


@pytest.mark.parametrize("name", ["run_cell_async", "run_code", "safe_execfile_ipy"])
def test_a_renamed_frame_is_missing_although_the_old_name_works(shell, monkeypatch, name):
    method = getattr(InteractiveShell, name)
    monkeypatch.setattr(method, "__code__", method.__code__.replace(co_name="renamed"))
    assert missing_at_loading(shell) == [f"InteractiveShell.{name}"]


@pytest.mark.parametrize("variable", ["silent", "result"])
def test_a_renamed_local_variable_is_missing(shell, monkeypatch, variable):
    def renamed(names):
        return tuple("renamed" if name == variable else name for name in names)

    code = InteractiveShell.run_cell_async.__code__
    code = code.replace(co_varnames=renamed(code.co_varnames), co_cellvars=renamed(code.co_cellvars))
    monkeypatch.setattr(InteractiveShell.run_cell_async, "__code__", code)
    assert missing_at_loading(shell) == [f"the variable {variable} of InteractiveShell.run_cell_async"]


def test_it_loads_from_a_cell_although_a_local_variable_is_missing(shell):
    shell.extension_manager.unload_extension("gpumagic")

    async def run_cell_async():
        """Stands for IPython's frame of that name, without its variables."""
        shell.extension_manager.load_extension("gpumagic")

    run_cell_async.__code__ = run_cell_async.__code__.replace(co_qualname="InteractiveShell.run_cell_async")
    asyncio.run(run_cell_async())
    assert "gpumem" in shell.magics_manager.magics["line"]


def test_a_method_that_another_package_wraps_is_not_missing(shell, monkeypatch):
    run_code = InteractiveShell.run_code
    monkeypatch.setattr(InteractiveShell, "run_code", lambda *arguments, **keywords: run_code(*arguments, **keywords))
    assert warnings_of_loading(shell) == []


def test_another_kind_of_kernel_need_not_be_like_ipykernel(shell, monkeypatch):
    monkeypatch.setattr(shell, "kernel", object(), raising=False)
    assert warnings_of_loading(shell) == []


def test_load_ext_warns_although_the_panel_has_loaded_the_extension(shell, monkeypatch):
    shell.extension_manager.unload_extension("gpumagic")
    load(shell)
    monkeypatch.delattr(InteractiveShell, "safe_execfile_ipy")
    with pytest.warns(RuntimeWarning, match="safe_execfile_ipy"):
        shell.run_line_magic("load_ext", "gpumagic")


def test_a_kernel_is_checked_too(start_kernel):
    kernel = start_kernel("simulated", load=False)
    assert "private parts" not in kernel.attempt("%load_ext gpumagic").text
    kernel.run("import ipykernel.comm\ndel get_ipython().kernel.comm_manager\nipykernel.comm.Comm.on_msg = None")
    outcome = kernel.attempt("%reload_ext gpumagic")
    assert outcome.status == "ok"
    assert f"ipykernel {kernel.value('ipykernel.__version__')} does not have" in outcome.text
    assert "kernel.comm_manager.comms, Comm._msg_callback." in outcome.text
