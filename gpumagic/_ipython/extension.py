"""Installs the extension in a shell, and takes it out again. PyTorch's patched peak counter outlasts unloading."""

from contextlib import AbstractContextManager
from typing import Any

from IPython.core.error import UsageError

from gpumagic._core.patching import replaced
from gpumagic._ipython.header import HeaderRewriter, with_loop
from gpumagic._ipython.hooks import Hooks, hooks_of
from gpumagic._ipython.internals import warn_if_missing
from gpumagic._ipython.magics import GpuMagics
from gpumagic._process.runtime import Settings

_EVENTS = ("pre_execute", "pre_run_cell", "post_execute", "post_run_cell")


def _allow_unloading(manager: Any) -> AbstractContextManager[None]:
    """Lets %unload_ext work although %load_ext never ran.

    IPython unloads only what it lists as loaded. But if we were listed, the user's own %load_ext would complain.
    """
    unload_extension = manager.unload_extension

    def list_and_unload(module_str: str) -> Any:
        if module_str == "gpumagic":
            manager.loaded.add(module_str)
        return unload_extension(module_str)

    return replaced(manager, "unload_extension", list_and_unload)


def _transforming_cells(shell: Any, hooks: Hooks) -> AbstractContextManager[None]:
    """Passes each cell's syntax tree through the extension.

    It avoids `ast_transformers`. With any there, IPython recurses over each cell, and so fails on a long sum.
    """
    transform_ast = shell.transform_ast

    def transform(node: Any) -> Any:
        if hooks.active_session:
            hooks.session.auto_resume.raise_if_refused(node)
        return with_loop(transform_ast(node))

    return replaced(shell, "transform_ast", transform)


def load(shell: Any, *, by_load_ext: bool = False) -> Hooks:
    hooks = hooks_of(shell)
    # The side panel may have loaded it first, in a request whose output no one sees.
    if by_load_ext or hooks is None:
        warn_if_missing(shell)
    if hooks:
        return hooks
    hooks = Hooks(shell)
    if not by_load_ext:
        hooks.patches.enter_context(_allow_unloading(shell.extension_manager))
    shell.register_magics(GpuMagics(shell, hooks))
    shell.input_transformers_cleanup.append(HeaderRewriter(shell))
    hooks.patches.enter_context(_transforming_cells(shell, hooks))
    for event in _EVENTS:
        shell.events.register(event, getattr(hooks, event))
    return hooks


def unload(shell: Any) -> None:
    hooks = hooks_of(shell)
    if hooks is None:
        return
    if hooks.cells.is_judged():
        raise UsageError("gpumagic cannot be unloaded in a cell with --fit or --budget; do that in a cell of its own")
    # Nothing would stop the next cell from blocking.
    if hooks.runtime.suspension:
        hooks.session.resume_for_unloading()
    hooks.close()
    hooks.runtime.settings = Settings()
    for event in _EVENTS:
        shell.events.unregister(event, getattr(hooks, event))
    transformers = shell.input_transformers_cleanup
    transformers[:] = [transformer for transformer in transformers if not isinstance(transformer, HeaderRewriter)]
    magics = shell.magics_manager.registry.pop(GpuMagics.__name__)
    shell.configurables.remove(magics)
    for kind, functions in magics.magics.items():
        for name in functions:
            shell.magics_manager.magics[kind].pop(name, None)
