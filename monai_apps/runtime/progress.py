"""Progress reporting."""

import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 10
_DELAY_SECONDS = 1


def track_progress[Item](
    items: Iterable[Item], description: str, total: int, initial: int = 0
) -> Iterator[Item]:
    """Yield `items` while showing a progress bar, or while logging it periodically without a terminal.

    Args:
        items: The remaining items.
        description: The label of the bar.
        total: The number of items, including the completed ones.
        initial: The number of items that are already completed.
    """
    options: dict[str, Any] = {"disable": total < 2, "delay": _DELAY_SECONDS, "smoothing": 0.05}
    if not sys.stderr.isatty():
        options |= {"file": _LogStream(), "mininterval": _LOG_INTERVAL_SECONDS}
    yield from tqdm(items, description, total, initial=initial, **options)


class _LogStream:
    def write(self, text: str) -> None:
        if text.strip():
            logger.info("%s", text.strip())
