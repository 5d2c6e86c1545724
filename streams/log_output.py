"""A process's own log output: lines for people, or JSON for machines. Never content or keys."""

import logging
from datetime import UTC, datetime

import orjson

from tokentape.schemas.ids import RESPONSE_ID
from tokentape.schemas.settings import MonitorSettings


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": (message := record.getMessage().encode(errors="replace").decode()),
            **getattr(record, "fields", {}),
        }
        if about := RESPONSE_ID.search(message):
            line["response_id"] = about[0]
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return orjson.dumps(line).decode()


def configure_logging(settings: MonitorSettings) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(JsonLines() if settings.log_format == "json" else text)
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    # Libraries' own debug lines may quote requests, so they never go below warnings.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler])
    logging.getLogger("tokentape").setLevel(level)
