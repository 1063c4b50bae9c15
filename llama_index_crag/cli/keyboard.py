"""Single keys, from a terminal without Enter or from a pipe."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def keys() -> Iterator[Iterator[str]]:
    """Lower-case keys, which end with the input. The terminal is restored on the way out."""
    if not sys.stdin.isatty():
        # A line is a run of keys, except that "yes" is not y, e and s(kip).
        words = (word for line in sys.stdin for word in line.lower().split())
        yield (key for word in words for key in (word[0] if word in ("yes", "no", "skip", "undo", "quit") else word))
    elif sys.platform == "win32":
        import msvcrt

        yield (key.lower().replace("\x03", "q") for key in iter(msvcrt.getwch, "\x1a"))
    else:
        import termios
        import tty

        descriptor = sys.stdin.fileno()
        before = termios.tcgetattr(descriptor)
        try:
            tty.setcbreak(descriptor)
            yield _pressed(descriptor)
        finally:
            termios.tcsetattr(descriptor, termios.TCSAFLUSH, before)


def _pressed(descriptor: int) -> Iterator[str]:
    while (pressed := os.read(descriptor, 1024)) not in (b"", b"\x04"):
        # Arrows, function keys and pasted text arrive as several bytes, among them letters and digits.
        if len(pressed) == 1:
            yield pressed.decode(errors="replace").lower()
