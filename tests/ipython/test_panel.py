"""The panel's side in the kernel, under each version of ipykernel. The rest is in tests/browser."""

from gpumagic._ipython.panel_actions import CHANNEL
from tests.kernels import TIMEOUT


def test_the_kernels_comms_say_whether_tracking_is_on(start_kernel):
    kernel = start_kernel("simulated", load=False)

    def is_tracked_after(code):
        kernel.run(code)
        return CHANNEL in kernel.client.comm_info(CHANNEL, reply=True, timeout=TIMEOUT)["content"]["comms"]

    track, untrack = (f"answer(get_ipython(), 1, {action!r}, {{}});" for action in ("track", "untrack"))
    assert not is_tracked_after("from gpumagic._ipython.panel import answer")
    assert is_tracked_after(track)
    assert is_tracked_after("%reload_ext gpumagic")
    assert not is_tracked_after(untrack)
    assert is_tracked_after(track)
    assert not is_tracked_after("%unload_ext gpumagic")
