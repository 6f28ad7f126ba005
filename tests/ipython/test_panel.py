"""The panel's side in the kernel, under each version of ipykernel. The rest is in tests/browser."""

import json

from gpumagic._ipython.panel import CHANNEL, PROTOCOL, answer
from tests.support.kernels import MIB, TIMEOUT


def test_the_kernels_comms_say_whether_tracking_is_on(start_kernel):
    kernel = start_kernel("simulated", load=False)

    def is_tracked_after(code):
        kernel.run(code)
        return CHANNEL in kernel.client.comm_info(CHANNEL, reply=True, timeout=TIMEOUT)["content"]["comms"]

    track, untrack = (f"answer(get_ipython(), {PROTOCOL}, {action!r}, {{}});" for action in ("track", "untrack"))
    assert not is_tracked_after("from gpumagic._ipython.panel import answer")
    assert is_tracked_after(track)
    assert is_tracked_after("%reload_ext gpumagic")
    assert not is_tracked_after(untrack)
    assert is_tracked_after(track)
    assert not is_tracked_after("%unload_ext gpumagic")


def test_a_panel_of_another_version_is_told_so(shell):
    assert "another version" in answer(shell, PROTOCOL - 1, "track", {})["error"]


def test_a_reclaim_drops_what_its_preview_listed(shell):
    def ask(action, **arguments):
        return json.loads(json.dumps(answer(shell, PROTOCOL, action, arguments)))["value"]

    shell.run("a = mib(2)\nmib(4)")
    losses = ask("preview")["losses"]
    assert (losses["outputs"], losses["traceback"]) == (["Out[2]"], False)
    (gpu,) = ask("reclaim", accepted=losses)["gpus"]
    assert (gpu["freed_bytes"], gpu["skipped"], gpu["steps"][0]["name"]) == (4 * MIB, [], "Out[2]")
