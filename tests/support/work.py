"""Measuring work by counting it, which no busy machine can disturb."""

import sys


def lines_run(work, within=""):
    """The lines of Python that `work` runs, in files whose path contains `within`."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace if within in frame.f_code.co_filename else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return lines
