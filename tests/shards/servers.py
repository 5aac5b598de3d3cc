"""A web server on loopback that can be slow, drop connections and lack features.

    python servers.py FOLDER DELAY_SECONDS

prints its address and serves until its standard input closes.
"""

import http.client
import re
import sys
import threading
import time
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    delay = 0.0
    ranges = True
    length = True  # Whether the size of a whole file is announced.
    validator = "ETag"
    upstream = None  # The port of another server on loopback, whose answers are passed on.
    route = staticmethod(lambda path: path)  # Gives the path of the file to send, or JSON as bytes.

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # The path and the headers of each.
        self.mishaps = []  # For the next requests: "drop", "cut", "hang", a status (with headers), or a URL.
        self.waiting = self.most_waiting = 0
        self.lock = threading.Lock()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append((self.path, self.headers))
            mishap = server.mishaps.pop(0) if server.mishaps else None
            server.waiting += 1
            server.most_waiting = max(server.most_waiting, server.waiting)
        time.sleep(2 if mishap == "hang" else server.delay)
        with server.lock:
            server.waiting -= 1
        self.close_connection |= mishap in ("drop", "cut", "hang")
        if isinstance(mishap, int | tuple):
            status, headers = mishap if isinstance(mishap, tuple) else (mishap, {})
            self.start(status, {**headers, "Content-Length": 0})
        elif mishap and "://" in mishap:
            self.start(302, {"Location": mishap, "Content-Length": 0})
        elif mishap in (None, "cut"):
            (self.pass_on if server.upstream else self.send_file)(2 if mishap else 1)

    do_HEAD = do_PUT = do_GET

    def start(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def pass_on(self, share):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        connection.request(self.command, self.path, sent, dict(self.headers))
        response = connection.getresponse()
        body = response.read()
        connection.close()
        self.start(response.status, response.headers)
        self.wfile.write(body[: len(body) // share])

    def send_file(self, share):
        server = self.server
        if isinstance(routed := server.route(self.path), bytes):
            self.start(200, {"Content-Type": "application/json", "Content-Length": len(routed)})
            self.wfile.write(routed)
            return
        path = server.folder / unquote(urlsplit(routed).path).lstrip("/")
        if path.is_dir():
            page = "".join(
                f'<a href="{quote(entry.name)}{"/" * entry.is_dir()}">.</a>' for entry in path.iterdir()
            ).encode()
            self.start(200, {"Content-Type": "text/html", "Content-Length": len(page)})
            self.wfile.write(page if self.command == "GET" else b"")
            return
        if not path.exists():
            self.start(404, {"Content-Length": 0})
            return
        status = path.stat()
        tags = {"ETag": f'"{status.st_mtime_ns}"', "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
        headers = {server.validator: tags[server.validator]} if server.validator else {}
        span = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start = int(span[1]) if span else 0
        stop = min(int(span[2]) + 1, status.st_size) if span and span[2] else status.st_size
        if span and start >= stop:
            self.start(416, {"Content-Range": f"bytes */{status.st_size}", "Content-Length": 0})
            return
        if span:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        headers.update({"Content-Length": stop - start} if span or server.length else {"Connection": "close"})
        self.start(206 if span else 200, headers)
        if self.command == "GET" and (count := (stop - start) // share):
            with open(path, "rb") as file:
                self.connection.sendfile(file, start, count)


@contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    with serving(sys.argv[1]) as running, suppress(KeyboardInterrupt):
        running.delay = float(sys.argv[2])
        print(running.url, flush=True)
        sys.stdin.read()
