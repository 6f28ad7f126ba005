"""How long a restart and a parking take with 1 GiB of arrays, beside the machine's own transfer rates."""

from statistics import median

from benchmarks.timing import describe_machine, kernel, seconds, value

ROUNDS = 7
SET_UP = """
%load_ext gpumagic
import cupy as cp, cupyx, gpumagic, numpy, time
arrays = [cp.arange(2**21) for _ in range(64)]
def rate(copy):
    started = time.perf_counter()
    copy()
    cp.cuda.runtime.deviceSynchronize()
    return 1 / (time.perf_counter() - started)
def rates(host):
    device = cp.zeros(2**30, "u1")
    return rate(lambda: device.get(out=host)), rate(lambda: device.set(host))
"""
HOSTS = {"fresh ordinary": "numpy.empty(2**30, 'u1')", "pinned": "cupyx.empty_pinned(2**30, 'u1')"}


def _line(name: str, times: list[float]) -> None:
    print(f"{name}: first {times[0]:.2f} s, median {median(times):.2f} s, most {max(times):.2f} s")


def main() -> None:
    print(describe_machine())
    with kernel(SET_UP) as client:
        restarts = []
        copies = []
        for _ in range(ROUNDS):
            seconds(client, "arrays[0] += 1; arrays[1].sum();")
            restarts.append(seconds(client, "report = gpumagic.reset(context=True)"))
            copies.append(value(client, "report.gpus[0].restart.copy_seconds"))
        _line("restart, as a whole cell", restarts)
        _line("  of that, the copies out and back", copies)
        offloads = [(seconds(client, "%gpupark"), seconds(client, "%gpuresume")) for _ in range(3)]
        _line("park", [out for out, _ in offloads])
        _line("resume", [back for _, back in offloads])
        for name, host in HOSTS.items():
            out, back = value(client, f"rates({host})")
            print(f"one copy with {name} memory: {out:.1f} GiB/s out, {back:.1f} GiB/s back")


if __name__ == "__main__":
    main()
