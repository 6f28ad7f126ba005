"""The notes that parked processes leave for `ps` and the panel."""

import os
import subprocess
import time

from gpumagic._device import parked_registry


def test_old_notes_of_dead_processes_go_and_a_living_ones_stays(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    parked_registry.register({"GPU-0": 8})
    folder = parked_registry.private_folder()
    (own,) = folder.iterdir()
    dead = [subprocess.Popen(["true"]) for _ in range(2)]
    old, recent = (folder / f"{process.pid}.parked" for process in dead)
    for process, note in zip(dead, (old, recent), strict=True):
        process.wait()
        note.write_text(own.read_text())
    last_week = time.time() - 7 * 24 * 3600
    for note in (own, old):
        os.utime(note, (last_week, last_week))

    assert parked_registry.parked_processes() == {os.getpid(): {"GPU-0": 8}}
    assert set(folder.iterdir()) == {own, recent}
