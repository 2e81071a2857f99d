"""Functions for a compile worker to call. The worker imports this module, so it has few imports."""

import os
import time


def consume_cpu(seconds):
    """Returns the process's niceness."""
    deadline = time.process_time() + seconds
    while time.process_time() < deadline:
        sum(range(10_000))
    return os.nice(0)


def allocate_bytes(byte_count):
    return len(bytes(byte_count))
