"""A loopback HTTP server that misbehaves on request."""

import contextlib
import email.utils
import gzip
import http.server
import re
import threading
import urllib.parse
import zlib

S3_BAD_RANGE = b"<Error><Code>InvalidRange</Code><Message>Not satisfiable</Message></Error>"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, (name, _, query) = self.server, urllib.parse.unquote(self.path[1:]).partition("?")
        server.seen.append((self.command, self.headers))
        server.requests += self.command == "GET"
        fault = server.faults.pop() if server.faults and self.command == "GET" else None
        server.before_reply(self.command, name)
        if name.startswith("moved/"):
            return self.reply(302, {"Location": name.removeprefix("moved")}, b"")
        if fault == "busy" or (self.command == "HEAD" and query.startswith("signature")):
            return self.reply(503 if fault else 403, {}, b"")
        if not (server.folder / name).is_file():
            return self.reply(404, {}, b"")
        whole = (server.folder / name).read_bytes()
        headers = self.versions(server.folder / name, whole)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (server.ranges and wanted) or fault == "whole":
            return self.reply(200, headers, whole, fault)
        first = int(wanted[1]) + 2560 * (fault == "shifted")
        if first >= len(whole):
            return self.reply(416, {"Content-Range": f"bytes */{len(whole)}"}, S3_BAD_RANGE)
        data = whole[first:][: int(wanted[2]) + 1 - int(wanted[1]) - (fault == "short")]
        if fault != "unnamed":
            headers["Content-Range"] = f"bytes {first}-{first + len(data) - 1}/{len(whole)}"
        if fault == "compressed":
            headers["Content-Encoding"], data = "gzip", gzip.compress(data)
        self.reply(206, headers, whole if fault == "long" else data, fault)

    do_HEAD = do_GET

    def versions(self, path, whole):
        if self.server.versions == "Last-Modified":
            return {"Last-Modified": email.utils.formatdate(path.stat().st_mtime, usegmt=True)}
        if self.server.versions == "ETag" or (self.server.versions and self.command == "HEAD"):
            return {"ETag": f'"{zlib.crc32(whole)}"'}
        return {}

    def reply(self, status, headers, data, fault=None):
        if fault != "silent":
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(data))}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.server.sent.append((self.path[1:], len(data)))
                self.wfile.write(data[: len(data) // 2] if fault in ("cut", "stall") else data)
        if fault in ("silent", "stall"):
            self.server.stalling.set()
            self.rfile.read(1)  # until the client hangs up
        self.close_connection = fault in ("cut", "silent", "stall")

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def serving(folder, ranges=True, versions="ETag"):
    """Its `faults` say how to break the next GET requests. `versions` is a header's name, "only for HEAD" or None."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder, server.ranges, server.versions = folder, ranges, versions
        server.faults, server.seen, server.requests, server.stalling = [], [], 0, threading.Event()
        server.sent, server.before_reply = [], lambda method, name: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
