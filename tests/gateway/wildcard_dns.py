"""Gives a client a wildcard name that leads to loopback, and no other name at all."""

import random
import socketserver
import threading
from contextlib import contextmanager

import dns.message
import dns.name
import dns.rcode
import dns.rdatatype
import dns.rrset

DOMAIN = "aenv.test"
# In a mount namespace of its own, so that the machine's files stay as they are.
SCRIPT = 'mount --bind "$0/resolv.conf" /etc/resolv.conf && mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf && "$@"'


class Resolver(socketserver.BaseRequestHandler):
    def handle(self):
        packet, connection = self.request
        query = dns.message.from_wire(packet)
        answer = dns.message.make_response(query, recursion_available=True)
        [question] = query.question
        if not question.name.is_subdomain(dns.name.from_text(DOMAIN)):
            answer.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            answer.answer.append(dns.rrset.from_text(question.name, 60, "IN", "A", "127.0.0.1"))
        connection.sendto(answer.to_wire(), self.client_address)


@contextmanager
def wildcard_dns(folder):
    """Yields what to put before a command so that it asks our resolver alone."""
    # resolv.conf cannot name a port, so each run takes a loopback address of its own.
    address = f"127.53.{random.randrange(256)}.{random.randrange(1, 255)}"
    (folder / "resolv.conf").write_text(f"nameserver {address}\n")
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files dns\n")
    with socketserver.UDPServer((address, 53), Resolver) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield ["unshare", "--mount", "sh", "-c", SCRIPT, str(folder)]
        server.shutdown()
