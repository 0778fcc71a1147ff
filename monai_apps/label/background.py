"""Background threads."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


def run_in_background[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call `function` in a daemon thread, which unlike an executor's does not delay process exit."""
    future: Future[Result] = Future()

    def set_result() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    Thread(target=set_result, daemon=True).start()
    return future
