"""Messages go to standard error, so that standard output holds only ids and results."""

import sys

from tokentape.streams.cli.terminal import printable


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)
