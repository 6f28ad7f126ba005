"""A stand-in for NVIDIA's two libraries, for what CI and any one card cannot show. See state.h."""

import os
import subprocess
import zlib
from pathlib import Path
from uuid import UUID

HERE = Path(__file__).parent
CONTEXT_BYTES = 500 * 2**20
NOT_AVAILABLE = 2**64 - 1


def build(folder):
    for source, library in (("nvml.c", "libnvidia-ml.so.1"), ("cuda.c", "libcuda.so.1")):
        command = ["cc", "-shared", "-fPIC", "-O1", f"-Wl,-soname,{library}", "-o", folder / library, HERE / source]
        subprocess.run([*command, "-ldl"], check=True)
    return folder


class StandIn:
    def __init__(self, libraries, folder):
        self.folder = folder
        for name in ("usage", "fail", "hang", "parked"):
            (folder / name).mkdir(parents=True)
        self.environment = {"STANDIN_NVIDIA": str(folder), "LD_LIBRARY_PATH": str(libraries)}
        self.set_gpus(1)

    def set_gpus(self, cards, mig_instances=0, total=16 * 2**30):
        """Writes the list of GPUs. The MIG instances belong to the last card, and follow it in the file."""
        places = [*((index, -1) for index in range(cards)), *((cards - 1, slot) for slot in range(mig_instances))]
        # Parked processes are listed by UUID for the whole machine, where other tests run too.
        own = zlib.crc32(bytes(self.folder))
        self.uuids = [
            f"{'GPU' if slot < 0 else 'MIG'}-{UUID(int=(row + 0xA1) << 120 | own)}"
            for row, (_, slot) in enumerate(places)
        ]
        lines = [
            f"{index} {slot} {uuid} {total} Stand-in {'card' if slot < 0 else '1g.10gb'}\n"
            for (index, slot), uuid in zip(places, self.uuids, strict=True)
        ]
        self.write("gpus", "".join(lines))

    def write(self, name, value):
        (self.folder / name).write_text(str(value))

    def fail(self, function, code):
        self.write(f"fail/{function}", code)

    def add_process(self, size, pid=None, row=0):
        self.write(f"usage/{row}.{pid or os.getpid()}", size)

    def process_bytes(self, pid, row=0):
        file = self.folder / f"usage/{row}.{pid}"
        return int(file.read_text()) if file.exists() else 0
