"""%gpumem watch and %gpumem doctor. Both are imported late, to keep %load_ext quick."""

from argparse import Namespace

from gpumagic._ipython import parsers
from gpumagic._ipython.output import plain_errors, show, view
from gpumagic._setup.machine import this_machine


def _watch(flags: Namespace) -> None:
    from gpumagic._ipython.widget.monitor import watch

    if flags.store or flags.quiet:
        parsers.LINE.error("'watch' takes only --top; to keep the widget in a variable, use gpumagic.Monitor()")
    with plain_errors():
        watch(flags.top)


def _doctor(flags: Namespace) -> None:
    from gpumagic._doctor.diagnosis import diagnose

    if flags.store or flags.quiet or flags.top is not None:
        parsers.LINE.error("'doctor' takes no flags")
    if this_machine().suspension:
        parsers.LINE.error("a parked kernel cannot ask the driver, so run '!gpumagic doctor' instead")
    show(view(diagnose()))


TOOLS = {"watch": _watch, "doctor": _doctor}
