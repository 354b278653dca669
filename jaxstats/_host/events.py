"""TensorBoard's event files: length-prefixed, checksummed protocol buffers."""

import os
import pathlib
import struct
import time
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from jaxstats._host.extras import import_extra


def _libraries() -> tuple[Any, Any]:
    """TensorBoard's own checksum is pure Python, and slower than all the rest of logging."""
    crc32c = import_extra("google_crc32c", "tensorboard").value

    def checksum(data: bytes) -> bytes:
        crc = crc32c(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    return import_extra("tensorboard.compat.proto.event_pb2", "tensorboard"), checksum


def read_events(path: pathlib.Path) -> Iterator[Any]:
    """Yields the events of a file. A torn last one is passed over."""
    (protos, checksum), end = _libraries(), path.stat().st_size
    with path.open("rb") as file:
        while len(head := file.read(12)) == 12:
            if checksum(head[:8]) == head[8:]:
                size = struct.unpack("<Q", head[:8])[0]
                data, tail = file.read(min(size, end)), file.read(4)
                if len(tail) < 4:
                    return
                if checksum(data) == tail:
                    yield protos.Event.FromString(data)
                    continue
            raise ValueError(f"{path}: a checksum fails before byte {file.tell()}. The file is damaged.")


class TensorBoardWriter:
    """Writes scalars as TensorBoard events. A resumed run replaces the old one from its first step on."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._protos, self._checksum = _libraries()
        self._directory = pathlib.Path(directory)
        self._file: BinaryIO | None = None

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        if self._file is None:
            self._directory.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads files in the order of their names.
            self._file = (self._directory / f"events.out.tfevents.{time.time():.6f}.jaxstats").open("xb")
            self._write(self._protos.Event(file_version="brain.Event:2"))
            self._write(self._protos.Event(step=step, session_log={"status": self._protos.SessionLog.START}))
        event = self._protos.Event(step=step)
        add = event.summary.value.add
        for key, value in scalars.items():
            add(tag=key, simple_value=value)
        self._write(event)

    def _write(self, event: Any) -> None:
        assert self._file
        event.wall_time = time.time()
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        self._file.write(length + self._checksum(length) + data + self._checksum(data))

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
