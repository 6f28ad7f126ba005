"""The state of spilling, and the line about what has spilled."""

from dataclasses import replace

import pytest

from gpumagic._records.spill import Obstacle, SpillReport, SpillState

MIB = 2**20
ONCE = SpillReport(300 * MIB, 900 * MIB, 700 * MIB, 12.34, None)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "full after 12.3 s, and up to 300 MiB spilled to host RAM. The code needed 900 MiB, and had 700 MiB."),
        ({"first_seconds": 0.01}, "The GPU was full, and up to"),
        ({"first_step": 5000, "spilled_steps": 1}, "full in step 5,000, and"),
        ({"first_step": 7, "spilled_steps": 3}, "full in 3 steps, first in step 7"),
        ({"needed_bytes": 600 * MIB}, "the free memory was in pieces"),
        ({"is_spilling": True}, "The GPU is full, and 300 MiB is spilling"),
        ({"is_steady": True, "step_seconds": 0.85}, "Every step is spilling about 300 MiB to host RAM, and takes 0.85"),
        ({"is_steady": True, "is_over": True}, "10 to 40 times as slow"),
        ({"is_new": False}, "300 MiB that spilled earlier"),
        ({"left_bytes": 100 * MIB}, "100 MiB stays in host RAM"),
    ],
)
def test_the_line_says_when_and_how_much(fields, words):
    assert words in replace(ONCE, **fields).to_text().replace("The cell", "The code")


def test_the_state_names_what_cannot_spill():
    text = SpillState(2**30, 0, 0, (Obstacle("JAX", "it has its own allocator"),)).to_text()
    assert text.startswith("Spilling is on · a reserve of 1.00 GiB of host RAM")
    assert text.endswith("JAX cannot spill, since it has its own allocator.")
