"""TLS from the control plane to a node, with nothing to issue, store or renew.

Both sides derive one key and certificate from the node's control token. The node serves it and the control plane trusts
nothing else for that node, so a connection proves that the far side already knows the token that is about to be sent.
"""

import hmac
import ssl
from datetime import UTC, datetime
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from aenv_common.memory_files import memory_file

_NAME = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "aenv node")])


def server_context(control_token: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    key = _key(control_token).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    # Python loads keys only from files.
    with open(memory_file("key"), "wb", buffering=0) as file:
        file.write(key + _certificate(control_token).encode())
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


@lru_cache(4096)
def client_context(control_token: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.load_verify_locations(cadata=_certificate(control_token))
    return context


def _key(control_token: str) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(hmac.digest(control_token.encode(), b"aenv node TLS 1", "sha256"))


def _certificate(control_token: str) -> str:
    """Byte for byte the same on both sides, since an Ed25519 signature has no random part."""
    key = _key(control_token)
    builder = x509.CertificateBuilder(
        issuer_name=_NAME,
        subject_name=_NAME,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime(2020, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, tzinfo=UTC),
    )
    return builder.sign(key, None).public_bytes(serialization.Encoding.PEM).decode()
