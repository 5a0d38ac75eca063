"""The OpenTelemetry Collector's own OTLP receiver, as otel-tui embeds it.

It has no query API, so what it accepted is read from its screen.
"""

import contextlib
import fcntl
import os
import pty
import socket
import struct
import subprocess
import termios
import threading

import pyte

from tests.backends.programs import find
from tests.support.ports import free_port
from tests.support.waiting import until

_ROWS, _COLUMNS = 60, 240


class Collector:
    def __init__(self, terminal, grpc, http):
        self._terminal = terminal
        self._ports = {"grpc": grpc, "http/protobuf": http}
        self._screen = pyte.Screen(_COLUMNS, _ROWS)

    def environment(self, protocol):
        return {
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._ports[protocol]}",
        }

    def next_page(self):
        """From traces to metrics to logs."""
        os.write(self._terminal, b"\t")

    def wait_for_row(self, *words):
        def shown():
            return any(all(word in row for word in words) for row in self._screen.display)

        try:
            until(shown, f"a row with {words}", timeout=60)
        except AssertionError as error:
            raise AssertionError("\n".join([str(error), *self._screen.display])) from None

    def _watch(self):
        stream = pyte.ByteStream(self._screen)
        with contextlib.suppress(OSError):  # the program has ended
            while output := os.read(self._terminal, 65536):
                stream.feed(output)

    def _is_listening(self):
        for port in self._ports.values():
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)):
                    return False
        return True


@contextlib.contextmanager
def running_collector(folder):
    grpc, http = free_port(), free_port()
    flags = ["--host=127.0.0.1", f"--grpc={grpc}", f"--http={http}", "--disable-internal-metrics"]
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", _ROWS, _COLUMNS, 0, 0))
    program = subprocess.Popen(
        # It draws on /dev/tty, so the terminal must be its controlling one.
        ["setsid", "--ctty", find("otel-tui"), *flags],
        env={"TERM": "xterm", "HOME": str(folder), "LANG": "C.UTF-8", "PATH": os.defpath},
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    collector = Collector(ours, grpc, http)
    watcher = threading.Thread(target=collector._watch, daemon=True)
    watcher.start()
    try:
        until(collector._is_listening, "otel-tui")
        yield collector
    finally:
        program.kill()
        program.wait()
        watcher.join()
        os.close(ours)
