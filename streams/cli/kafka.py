"""`tokentape kafka`."""

import logging
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from tokentape.schemas.settings import LogSettings


def kafka(
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="Port to listen on, on loopback.")
    ] = 9092,
    data: Annotated[
        Path,
        typer.Option(envvar="TOKENTAPE_DATA", help="The broker keeps its data in kafka/ here."),
    ] = LogSettings.model_fields["data"].default,
) -> None:
    """Run a single-node Apache Kafka on this machine, until Ctrl-C."""
    from tokentape.infra.kafka.broker import Broker

    logging.basicConfig(level=logging.INFO, format="%(message)s")  # A first start fetches Kafka.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Broker(data.expanduser() / "kafka", port) as broker:
        typer.echo(f"Kafka is ready: use --kafka {broker.address}. Its log is {broker.output}")
        broker.wait()
