"""Progress on stderr, so that stdout holds only results."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(description: str, total: int | None, unit: str, **options: Any) -> tqdm:
    """A bar that redraws rarely when stderr is a file or a pipe."""
    interval = 0.2 if sys.stderr.isatty() else 10.0
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        file=sys.stderr,
        mininterval=interval,
        dynamic_ncols=True,
        smoothing=0.05,
        **options,
    )


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
