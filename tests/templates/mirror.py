"""A company's package mirror: its own network namespace, private address, name server and authority."""

import fcntl
import hashlib
import socketserver
import ssl
import subprocess
import sys
import threading
import zipfile
from contextlib import ExitStack, contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import dns.message
import dns.rrset
import trustme

NAME = "mirror-of-aenv"
HOST = "mirror.test"
HOST_END, ADDRESS = "10.213.78.1", "10.213.78.2"


@contextmanager
def running(folder):
    """Yields the settings that point an instance at it."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    _write_wheel(folder / "simple/greeting")
    _write_archive(folder / "debian")

    def ip(script, *options, check=True):
        subprocess.run(["ip", *options, "-batch", "-"], input=script.encode(), check=check, capture_output=not check)

    remove = f"link delete {NAME}\nnetns delete {NAME}"
    with ExitStack() as stack:
        # Its address is fixed, so two test runs on one host take turns.
        fcntl.flock(stack.enter_context(open(f"/run/lock/{NAME}", "w")), fcntl.LOCK_EX)
        ip(remove, "-force", check=False)
        ip(f"netns add {NAME}\nlink add {NAME} type veth peer name eth0 netns {NAME}")
        stack.callback(ip, remove)
        ip(f"address add {HOST_END}/30 dev {NAME}\nlink set {NAME} up")
        ip(f"address add {ADDRESS}/30 dev eth0\nlink set eth0 up", "-n", NAME)
        argv = ["setpriv", "--pdeathsig", "KILL", "ip", "netns", "exec", NAME, sys.executable, "-P", __file__]
        server = stack.enter_context(subprocess.Popen(argv, cwd=folder, stdout=subprocess.PIPE))
        stack.callback(server.kill)
        assert server.stdout.readline() == b"ready\n"
        url = f"https://{HOST}"
        yield {
            "AENV_ALLOW_CIDRS": f"{ADDRESS}/32",
            "AENV_DNS_SERVERS": ADDRESS,
            "AENV_EXTRA_CA_FILE": str(folder / "ca.pem"),
            "AENV_PIP_INDEX_URL": f"{url}/simple/",
            "AENV_NPM_REGISTRY_URL": f"{url}/npm/",
            "AENV_APT_MIRRORS": ",".join(
                f"http://deb.debian.org/{archive}={url}/debian" for archive in ("debian", "debian-security")
            ),
        }


def _write_wheel(folder):
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / "greeting-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "print('from pip')")
        wheel.writestr("greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        wheel.writestr("greeting-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.dist-info/RECORD", "")


def _write_archive(folder):
    control = "Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: Tests\nDescription: A greeting\n"
    (folder / "tree/DEBIAN").mkdir(parents=True)
    (folder / "tree/DEBIAN/control").write_text(control)
    (folder / "tree/greeting").write_text("from apt\n")
    subprocess.run(["dpkg-deb", "--build", folder / "tree", folder / "greeting.deb"], check=True, capture_output=True)
    package = (folder / "greeting.deb").read_bytes()
    listing = f"{control}Filename: greeting.deb\nSize: {len(package)}\nSHA256: {hashlib.sha256(package).hexdigest()}\n"
    for suite in ("trixie", "trixie-updates", "trixie-security"):
        (folder / f"dists/{suite}/main/binary-amd64").mkdir(parents=True)
        (folder / f"dists/{suite}/main/binary-amd64/Packages").write_text(listing)


class _Files(SimpleHTTPRequestHandler):
    """Never hangs up: Python would skip TLS's closing message, and apt takes that for a failure."""

    protocol_version = "HTTP/1.1"

    def send_error(self, code, *_):
        self.send_response(code)
        self.send_header("Content-Length", "0")
        self.end_headers()


class _Dns(socketserver.BaseRequestHandler):
    def handle(self):
        wire, listener = self.request
        reply = dns.message.make_response(dns.message.from_wire(wire))
        if reply.question[0].to_text() == f"{HOST}. IN A":
            reply.answer.append(dns.rrset.from_text(f"{HOST}.", 60, "IN", "A", ADDRESS))
        listener.sendto(reply.to_wire(), self.client_address)


if __name__ == "__main__":
    threading.Thread(target=socketserver.UDPServer((ADDRESS, 53), _Dns).serve_forever).start()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.pem")
    web = ThreadingHTTPServer(("", 443), _Files, bind_and_activate=False)
    # Not server_bind, which would look its own name up.
    web.socket.bind(web.server_address)
    web.server_activate()
    web.socket = context.wrap_socket(web.socket, server_side=True, do_handshake_on_connect=False)
    print("ready", flush=True)
    web.serve_forever()
