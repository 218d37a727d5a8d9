"""A whole process's peak memory, on Linux. It imports only the standard library, as peers' workers use it."""

from pathlib import Path


def peak_bytes() -> int:
    """`getrusage` would count the parent's peak too."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields["VmHWM"].split()[0])
