"""Serves a folder over HTTP on this machine, with a delay before each reply, and counts the bytes that it sends."""

import contextlib
import http.server
import re
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    folder, delay, lengths = Path(), 0.0, list[int]()

    def do_GET(self) -> None:
        if self.path == "/sent":
            self.start_reply(200, len(total := b"%d" % sum(self.lengths)))
            self.wfile.write(total)
            return
        time.sleep(self.delay)
        if not (path := self.folder / self.path[1:]).is_file():
            return self.start_reply(404, 0)
        size, headers = path.stat().st_size, {"ETag": f'"{path.stat().st_mtime_ns}"'}
        start, stop, status = 0, size, 200
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, stop, status = int(wanted[1]), min(int(wanted[2]) + 1, size), 206
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.start_reply(status, stop - start, **headers)
        if self.command == "GET":
            self.lengths.append(stop - start)  # A reply counts in full as soon as it starts.
            with open(path, "rb") as file, contextlib.suppress(ConnectionError):
                self.connection.sendfile(file, start, stop - start)

    do_HEAD = do_GET

    def start_reply(self, status: int, length: int, **headers: str) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(length)}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments: object) -> None:
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *arguments: object) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*arguments)


@contextlib.contextmanager
def serving(folder: Path, delay: float) -> Iterator[str]:
    """Starts a server in a process of its own, and yields its URL."""
    command = [sys.executable, __file__, str(folder), str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


def bytes_sent(url: str) -> int:
    """Returns how many bytes of files the server at `url` has sent."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/sent") as reply:
        return int(reply.read())


if __name__ == "__main__":
    Handler.folder, Handler.delay = Path(sys.argv[1]), float(sys.argv[2])
    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
