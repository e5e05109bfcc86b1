"""Ctrl-C and SIGTERM, put off until the step in progress has been saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

NOTICE = b"\nStopping once this step is saved. Interrupt again to stop now.\n"


class Stopped(Exception):
    """Ends the run's coroutine, as asyncio does not unwind for a KeyboardInterrupt."""


class Interrupts:
    def __init__(self) -> None:
        self.asked = self._postponing = False

    def _handle(self, number: int, frame: object) -> None:
        if self.asked or not self._postponing:
            raise KeyboardInterrupt
        self.asked = True
        os.write(2, NOTICE)  # the handler may have cut into a buffered write

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Takes over the signals that the program has not claimed for itself."""
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                unclaimed = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
                if unclaimed and threading.current_thread() is threading.main_thread():
                    stack.callback(signal.signal, number, signal.signal(number, self._handle))
            try:
                yield
            except Stopped:
                raise KeyboardInterrupt from None

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """The block should end soon once `asked` is set."""
        self._postponing = True
        try:
            yield
        finally:
            self._postponing = False
        if self.asked:
            raise Stopped
