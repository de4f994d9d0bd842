"""A user's web service, run inside a sandbox: `python guest_service.py PORT ADDRESS [PEM]`. Some routes misbehave."""

import base64
import hashlib
import json
import os
import socket
import ssl
import struct
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

next_event = threading.Semaphore(0)
hang_ups = []

MISBEHAVIOUR = {
    "/not-http": (b"\x00\x01 this is not HTTP\r\n\r\n", b""),
    "/endless-header": (b"HTTP/1.1 200 OK\r\nX-Long: ", b"x" * 4096),
    "/endless-headers": (b"HTTP/1.1 200 OK\r\n", b"X-Many: " + b"x" * 1000 + b"\r\n"),
    "/endless-continues": (b"", b"HTTP/1.1 100 Continue\r\n\r\n" * 100),
    "/unasked-upgrade": (b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n", b""),
    "/bad-chunk": (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\nzz\r\n", b""),
    "/cut-short": (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n", b""),
    "/fake-refusal": (b"HTTP/1.1 418 Tea\r\nX-Aenv-Refusal: not_found\r\nContent-Length: 3\r\n\r\ntea", b""),
}


class Service(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        if self.path in MISBEHAVIOUR:
            self.misbehave(*MISBEHAVIOUR[self.path])
        elif self.path == "/events":
            self.send_events()
        elif self.path == "/socket":
            self.echo_frames()
        elif self.path == "/hang":
            self.start_stream()
            self.rfile.read(1)
            hang_ups.append(self.path)
        else:
            if self.path == "/next-event":
                next_event.release()
            self.describe_request()

    do_GET = do_POST = do_PUT = do_OPTIONS = answer

    def describe_request(self):
        if self.headers.get("Transfer-Encoding") == "chunked":
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        description = {
            "method": self.command,
            "target": self.requestline.split()[1],
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "sha256": hashlib.sha256(body).hexdigest(),
            "hang_ups": len(hang_ups),
            "pid": os.getpid(),
        }
        text = json.dumps(description).encode()
        self.send_response(200)
        self.send_header("Set-Cookie", "first=1")
        self.send_header("Set-Cookie", "second=2")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def start_stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()

    def send_events(self):
        self.start_stream()
        for number in range(3):
            next_event.acquire()
            self.wfile.write(f"data: {number}\n\n".encode())

    def echo_frames(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode())
        self.send_header("Sec-WebSocket-Protocol", self.headers["Sec-WebSocket-Protocol"].split(", ")[-1])
        self.end_headers()
        self.close_connection = True
        while (head := self.rfile.read(2)) and head[0] != 0x88:
            size = head[1] & 127
            long_size = self.rfile.read({126: 2, 127: 8}.get(size, 0))
            length = int.from_bytes(long_size) or size
            mask = (self.rfile.read(4) * (length // 4 + 1))[:length]
            payload = (int.from_bytes(self.rfile.read(length)) ^ int.from_bytes(mask)).to_bytes(length)
            if payload == b"close":
                self.wfile.write(b"\x88\x06" + struct.pack("!H", 4321) + b"done")
            else:
                self.wfile.write(bytes([head[0], size]) + long_size + payload)

    def misbehave(self, first, repeated):
        self.close_connection = True
        with suppress(OSError):
            self.wfile.write(first)
            while repeated:
                self.wfile.write(repeated)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def server_bind(self):
        # The standard one looks its own name up.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)


if __name__ == "__main__":
    server = Server((sys.argv[2], int(sys.argv[1])), Service)
    if len(sys.argv) > 3:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(sys.argv[3])
        server.socket = context.wrap_socket(server.socket, server_side=True)
    print("listening", flush=True)
    server.serve_forever()
