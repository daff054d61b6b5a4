"""Framed messages over a Unix socket. Requests are pickled; answers are JSON, so nothing from a worker is unpickled."""

import socket
import struct

from evaluator.limits import MESSAGE_BYTES

_HEADER = struct.Struct("!Q")


def send(channel: socket.socket, payload: bytes, descriptor: int | None = None) -> None:
    socket.send_fds(channel, [_HEADER.pack(len(payload))], [] if descriptor is None else [descriptor])
    channel.sendall(payload)


def receive(channel: socket.socket) -> tuple[bytes, list[int]]:
    """Wait for one message from a trusted sender."""
    header, descriptors, _, _ = socket.recv_fds(channel, _HEADER.size, 1)
    if not header:
        raise EOFError
    (size,) = _HEADER.unpack(header)
    payload = bytearray()
    while len(payload) < size:
        if not (part := channel.recv(size - len(payload))):
            raise EOFError
        payload += part
    return bytes(payload), descriptors


class Inbox:
    """Collects messages from a sender that may stall halfway through one, or never stop."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def take(self) -> bytes | None:
        if len(self._buffer) < _HEADER.size:
            return None
        (size,) = _HEADER.unpack_from(self._buffer)
        if size > MESSAGE_BYTES:
            raise ValueError("message too long")
        end = _HEADER.size + size
        if len(self._buffer) < end:
            return None
        message = bytes(self._buffer[_HEADER.size : end])
        del self._buffer[:end]
        return message
