"""The steps and findings since a digest was saved, so that killing its launcher loses none.

The file has a line of JSON for each small digest, appended before the journal lets go of its steps.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Final

import msgspec

from otel_gpu_report import digest
from otel_gpu_report.digest import Digest, Process
from otel_gpu_report.runs import join

FILE: Final = "digest-tail.jsonl"
_MAX_BYTES: Final = 16 << 20


def begin(part: Path) -> None:
    """Start afresh, once the digest holds all that came before."""
    (part / FILE).write_bytes(b"")


def append(part: Path, news: Digest) -> bool:
    """Whether there is room for more."""
    with (part / FILE).open("r+b") as file:
        file.seek(0, 2)
        file.write(digest.as_json(news) + b"\n")
        return file.tell() < _MAX_BYTES


def remove(part: Path) -> None:
    with contextlib.suppress(OSError):
        (part / FILE).unlink()


def load(part: Path) -> Digest | None:
    """As `digest.load`, with the tail added."""
    try:
        # First, since a launcher that is running saves its digest before it empties the tail.
        with (part / FILE).open("rb") as file:
            lines = file.read(4 * _MAX_BYTES).split(b"\n")[:-1]
    except OSError:
        return digest.load(part)
    whole = digest.load(part)
    if whole is None or whole.complete:
        return whole
    pieces: dict[str, list[Process]] = {each.id: [each] for each in whole.processes}
    whole.current = True
    for line in lines:
        try:
            news = msgspec.json.decode(line, type=Digest)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            whole.current = False
            continue
        if news.serial > whole.serial:
            whole.findings += news.findings
            for process in news.processes:
                pieces.setdefault(process.id, []).append(process)
    whole.processes = [join(each) for each in pieces.values()]
    return whole
