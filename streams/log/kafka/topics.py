"""Creates topics, and checks that existing ones keep their values as the program expects."""

import asyncio
import logging
from collections.abc import Mapping

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.base import MAX_VALUE_BYTES, Topic

logger = logging.getLogger(__name__)

MAX_BATCH_BYTES = MAX_VALUE_BYTES + (1 << 20)
_NO_LIMIT = 2**63 - 1
_SPREAD_SECONDS = 0.02


def topic_config(topic: Topic, settings: LogSettings) -> dict[str, int | str]:
    retention = max(1, int(settings.retention_hours * 3_600_000))
    config: dict[str, int | str] = {
        "cleanup.policy": "compact" if topic.kept == "compacted" else "delete",
        "max.message.bytes": MAX_BATCH_BYTES,
        "retention.bytes": -1,
        "retention.ms": retention if topic.kept == "retention" else -1,
        "unclean.leader.election.enable": "false",
    }
    # Kafka expires and compacts whole segments, and never the one that it is writing.
    if topic.kept == "retention":
        config["segment.ms"] = max(1000, retention // 8)
    elif topic.kept == "compacted":
        config |= {
            "segment.ms": segment_ms(settings),
            "max.compaction.lag.ms": segment_ms(settings),
            "min.compaction.lag.ms": min(60_000, segment_ms(settings)),
            "delete.retention.ms": retention,
        }
    return config


def segment_ms(settings: LogSettings) -> int:
    """Half of the time allowed for compaction goes to closing the segment."""
    return max(1000, int(settings.compaction_hours * 3_600_000 / 2))


async def ensure_topic(
    admin: AIOKafkaAdminClient,
    name: str,
    partitions: int,
    config: Mapping[str, object],
    settings: LogSettings,
) -> int:
    # Asking for a missing topic's metadata may make the broker create it, so settings come first.
    if (found := await _read_config(admin, name)) is None:
        await _create(admin, name, partitions, config, settings.replication)
    while (found := found or await _read_config(admin, name)) is None:
        await asyncio.sleep(_SPREAD_SECONDS)
    while not (layout := (await admin.describe_topics([name]))[0]["partitions"]):
        await asyncio.sleep(_SPREAD_SECONDS)
    _check(name, found, config)
    if len(layout[0]["replicas"]) >= 3 and int(found["min.insync.replicas"]) < 2:
        logger.warning("topic %s may lose acknowledged writes: set min.insync.replicas=2", name)
    for field, key in (("retention_hours", "retention.ms"), ("compaction_hours", "segment.ms")):
        applies = (config["cleanup.policy"] == "compact") == (field == "compaction_hours")
        if applies and field in settings.model_fields_set and found[key] != str(config.get(key)):
            logger.warning(
                "topic %s keeps its %s=%s: --%s applies only to new topics",
                *(name, key, found[key], field.replace("_", "-")),
            )
    return len(layout)


async def _read_config(admin: AIOKafkaAdminClient, name: str) -> dict[str, str] | None:
    [response] = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
    [(code, message, _, _, entries)] = response.resources
    if code == errors.UnknownTopicOrPartitionError.errno:
        return None
    _raise_for(code, f"cannot read the settings of topic {name}", message)
    return {key: value for key, value, *_ in entries}


async def _create(
    admin: AIOKafkaAdminClient,
    name: str,
    partitions: int,
    config: Mapping[str, object],
    replication: int | None,
) -> None:
    replication = replication or min(3, len((await admin.describe_cluster())["brokers"]))
    config = {**config, "min.insync.replicas": 2 if replication >= 3 else 1}
    texts = {key: str(value) for key, value in config.items()}
    response = await admin.create_topics(
        [NewTopic(name, partitions, replication, topic_configs=texts)]
    )
    [(_, code, message)] = response.topic_errors
    if code != errors.TopicAlreadyExistsError.errno:
        _raise_for(code, f"cannot create topic {name}", message)


def _raise_for(code: int, failed: str, message: str | None) -> None:
    if code:
        error = errors.for_code(code)
        if error.retriable:
            raise error(message)
        raise OperatorError(f"{failed}: {message or error.__name__}")


def _check(name: str, found: Mapping[str, str], wanted: Mapping[str, object]) -> None:
    """Refuse settings that lose values or keep erased ones. The operator may tune the others."""
    is_compacted = wanted["cleanup.policy"] == "compact"
    is_forever = not is_compacted and wanted["retention.ms"] == -1
    is_wrong = {
        "cleanup.policy": found["cleanup.policy"] != wanted["cleanup.policy"],
        "max.message.bytes": int(found["max.message.bytes"]) < MAX_BATCH_BYTES,
        "retention.ms": is_forever and int(found["retention.ms"]) >= 0,
        "retention.bytes": is_forever and int(found["retention.bytes"]) >= 0,
        "max.compaction.lag.ms": is_compacted and int(found["max.compaction.lag.ms"]) == _NO_LIMIT,
        "unclean.leader.election.enable": found.get("unclean.leader.election.enable") == "true",
    }
    if faults := [
        f"{key}={wanted[key]}, not {found[key]}" for key, wrong in is_wrong.items() if wrong
    ]:
        raise OperatorError(f"topic {name} needs {'; '.join(faults)}")
