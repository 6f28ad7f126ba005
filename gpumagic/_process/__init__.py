"""The state of this process: its GPUs and libraries, its threads and frames, and what gpumagic remembers."""
