"""Installs the extension in a shell, and takes all of it out again."""

from typing import Any

from gpumagic._ipython.auto_resume import AutoResume
from gpumagic._ipython.header import HeaderRewriter, RepeatRewriter
from gpumagic._ipython.magics import GpuMagics
from gpumagic._ipython.output import plain_errors
from gpumagic._ipython.progress import progress_in
from gpumagic._ipython.session import Session, session_of
from gpumagic._snapshot.runtime import Settings

_EVENTS = ("pre_execute", "pre_run_cell", "post_execute", "post_run_cell")


def load(shell: Any) -> Session:
    """Called other than through the extension manager, it leaves the user's own %load_ext nothing to complain of."""
    if session := session_of(shell):
        return session
    session = Session(shell)
    shell.register_magics(GpuMagics(shell, session))
    shell.input_transformers_cleanup.append(HeaderRewriter(shell))
    shell.ast_transformers.extend([session.auto_resume, RepeatRewriter()])
    for event in _EVENTS:
        shell.events.register(event, getattr(session, event))
    return session


def unload(shell: Any) -> None:
    if (session := session_of(shell)) is None:
        return
    # Nothing would stop the next cell from blocking.
    if session.runtime.suspension:
        with plain_errors(), progress_in(shell) as progress:
            session.auto_resume.resume(progress)
    session.close()
    session.runtime.settings = Settings()
    for event in _EVENTS:
        shell.events.unregister(event, getattr(session, event))
    transformers = shell.input_transformers_cleanup
    transformers[:] = [one for one in transformers if not isinstance(one, HeaderRewriter)]
    shell.ast_transformers[:] = [
        one for one in shell.ast_transformers if not isinstance(one, AutoResume | RepeatRewriter)
    ]
    magics = shell.magics_manager.registry.pop(GpuMagics.__name__)
    shell.configurables.remove(magics)
    for kind, functions in magics.magics.items():
        for name in functions:
            shell.magics_manager.magics[kind].pop(name, None)
