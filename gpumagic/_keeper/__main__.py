"""Takes a task, and the bytes that the parent process needs on each GPU."""

import json
import os
import sys

from gpumagic._keeper.free_memory import free_memory_problem
from gpumagic._keeper.unblock import watch
from gpumagic._setup.sensors import open_sensors


def main(task: str, needs: str) -> None:
    sensors, sizes = open_sensors(), json.loads(needs)
    if task == "room":
        print(free_memory_problem(sensors, sizes))
    elif not sizes.keys() <= {gpu.uuid for gpu in sensors.gpus() if sensors.memory(gpu)}:
        sys.exit("it cannot see how full the GPUs are")
    elif task == "watch":
        watch(sensors, sizes, os.getppid())
    else:
        print("ready")


main(*sys.argv[1:])
