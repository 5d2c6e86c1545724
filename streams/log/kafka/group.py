"""Shares a topic's partitions through a consumer group that reads nothing."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from aiokafka.errors import GroupAuthorizationFailedError

from tokentape.schemas.base import OperatorError
from tokentape.streams.log.kafka.access import FAULTS, HEARTBEAT_SECONDS, SESSION_SECONDS, Access

logger = logging.getLogger(__name__)

_REJOIN_SECONDS = 1.0
_LEAVE_SECONDS = 2.0


class _Member(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, access: Access, group: str, topic: str) -> None:
        self.partitions: frozenset[int] = frozenset()
        self.changed = asyncio.Event()
        self._access = access
        self._group = group
        self._topic = topic

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        """Every rebalance revokes everything. Work goes on, since most of it comes back."""

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        self.partitions = frozenset(each.partition for each in assigned)
        self.changed.set()

    async def take_part(self) -> None:
        # The assignor keeps its member's last share in class attributes.
        assignor = type("Sticky", (StickyPartitionAssignor,), {})
        while True:
            self._consumer = AIOKafkaConsumer(
                **self._access.options,
                group_id=self._group,
                enable_auto_commit=False,
                partition_assignment_strategy=[assignor],
                session_timeout_ms=int(SESSION_SECONDS * 1000),
                heartbeat_interval_ms=int(HEARTBEAT_SECONDS * 1000),
                consumer_timeout_ms=60_000,
            )
            try:
                self._consumer.subscribe([self._topic], listener=self)
                await self._consumer.start()
                while True:  # All is paused, so this only waits for the group's errors.
                    await self._consumer.getone()
            except GroupAuthorizationFailedError:
                raise OperatorError(f"Kafka does not let this user join {self._group}") from None
            except FAULTS as error:
                logger.warning("rejoining group %s: %s", self._group, error)
            finally:
                with suppress(*FAULTS):
                    await asyncio.wait_for(self._consumer.stop(), _LEAVE_SECONDS)
            await asyncio.sleep(_REJOIN_SECONDS)


async def share_partitions(
    access: Access, group: str, topic: str
) -> AsyncGenerator[frozenset[int], None]:
    member = _Member(access, group, topic)
    membership = asyncio.create_task(member.take_part(), name=f"member of {group}")
    membership.add_done_callback(lambda _: member.changed.set())
    last = None
    try:
        while True:
            await member.changed.wait()
            member.changed.clear()
            if membership.done():
                membership.result()
            if member.partitions != last:
                last = member.partitions
                yield last
    finally:
        membership.cancel()
        await asyncio.wait([membership])
