"""Relays messages between the caller's side channels and the players of other processes."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from mlagents_envs.side_channel import IncomingMessage, SideChannel

ChannelMessages = list[tuple[int, bytes]]
"""Message payloads in order, each with the index of its channel."""


def pop_outgoing_messages(channels: Sequence[Any]) -> ChannelMessages:
    """Remove and return the messages that are queued on `channels`."""
    messages: ChannelMessages = []
    for index, channel in enumerate(channels):
        payloads, channel.message_queue = channel.message_queue, []
        messages += ((index, bytes(payload)) for payload in payloads)
    return messages


def deliver_messages(channels: Sequence[Any], messages: ChannelMessages) -> None:
    """Pass the `messages` that players sent to their `channels`."""
    for index, payload in messages:
        channels[index].on_message_received(IncomingMessage(payload))


class _ProxyChannel(SideChannel):
    def __init__(self, channel_id: UUID, index: int, received_messages: ChannelMessages) -> None:
        super().__init__(channel_id)
        self._index, self._received_messages = index, received_messages

    def on_message_received(self, message: IncomingMessage) -> None:
        self._received_messages.append((self._index, bytes(message.get_raw_bytes())))


class SideChannelRelay:
    """A worker's proxies for the channels with `channel_ids`, which are in the main process."""

    def __init__(self, channel_ids: list[UUID], initial_messages: ChannelMessages) -> None:
        self._received_messages: ChannelMessages = []
        self.channels = [
            _ProxyChannel(channel_id, index, self._received_messages)
            for index, channel_id in enumerate(channel_ids)
        ]
        self.queue_messages(initial_messages)

    def queue_messages(self, messages: ChannelMessages) -> None:
        for index, payload in messages:
            self.channels[index].message_queue.append(payload)

    def pop_received_messages(self) -> ChannelMessages:
        messages = self._received_messages.copy()
        self._received_messages.clear()
        return messages
