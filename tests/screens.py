"""A program on a pseudo-terminal of its own, which the tests type at as a person would."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import termios
from typing import Any


class Screen:
    """Use it in a `with`. The terminal controls the program, so Ctrl-C is a key and not a call of kill."""

    def __init__(self, *command: Any, **popen: Any) -> None:
        self.ours, self.theirs = pty.openpty()
        fcntl.ioctl(self.theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        os.set_blocking(self.ours, False)
        self.first_modes = self.modes()
        self.unread = b""
        streams: dict[str, Any] = {"stdin": self.theirs, "stdout": self.theirs, "stderr": self.theirs}
        self.process = subprocess.Popen(
            [str(word) for word in command],
            start_new_session=True,
            preexec_fn=self.log_in,
            **(streams | popen),
        )

    def log_in(self) -> None:
        """Runs in the child. Tests under nohup, or in the background, would hand it signals that are ignored."""
        fcntl.ioctl(self.theirs, termios.TIOCSCTTY, 0)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)

    def __enter__(self) -> "Screen":
        return self

    def __exit__(self, *_: Any) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self.ours)
        os.close(self.theirs)

    def modes(self) -> list[Any]:
        return termios.tcgetattr(self.theirs)

    def until(self, mark: str, keys: str | bytes = "") -> str:
        """Types the keys, and gives what is shown up to the mark and with it. The deadline only ends a hang."""
        typed = keys.encode() if isinstance(keys, str) else keys
        while typed or mark.encode() not in self.unread:
            readable, writable, _ = select.select([self.ours], [self.ours] if typed else [], [], 60)
            assert readable or writable, f"no {mark!r} in {self.unread[-2000:]!r}"
            if readable:
                self.unread += os.read(self.ours, 65536)
            if writable:
                typed = typed[os.write(self.ours, typed[:1024]) :]
        end = self.unread.index(mark.encode()) + len(mark.encode())
        shown, self.unread = self.unread[:end], self.unread[end:]
        return shown.decode(errors="replace")

    def type(self, keys: str | bytes) -> None:
        self.until("", keys)
