"""Converts termination signals into an exception, so that temporary files are deleted."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def exit_on_termination_signals() -> Iterator[None]:
    """Raise `SystemExit(128 + signal number)` on SIGTERM or SIGHUP during the block.

    A signal that the program handles or ignores, as under `nohup`, is left unchanged. So are both outside
    the main thread, where Python cannot set handlers.
    """
    is_exiting = False

    def raise_system_exit(signal_number: int, _: object) -> None:
        nonlocal is_exiting
        if not is_exiting:  # a closing terminal sends SIGHUP twice, which would interrupt the cleanup
            is_exiting = True
            raise SystemExit(128 + signal_number)

    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            for signal_number in _TERMINATION_SIGNALS:
                if signal.getsignal(signal_number) is signal.SIG_DFL:
                    signal.signal(signal_number, raise_system_exit)
                    cleanup.callback(signal.signal, signal_number, signal.SIG_DFL)
        yield
