"""TLS between one program's processes on different nodes.

All of them hold one self-signed certificate with its key, and trust nothing else.
"""

import functools
import os
from typing import TYPE_CHECKING

from tuneyard.common.errors import TuneError

if TYPE_CHECKING:
    import ssl

secret: bytes | None = None


def own_secret() -> bytes:
    global secret
    secret = secret or _generate()
    return secret


@functools.cache
def context(pem: bytes, server: bool) -> "ssl.SSLContext":
    import ssl

    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.check_hostname = False
    made.verify_mode = ssl.CERT_REQUIRED
    if server:
        made.num_tickets = 0  # An idle connection must have nothing to read.
    # OpenSSL reads keys from files only. This one is never on a disk.
    with open(os.memfd_create("tuneyard"), "wb", buffering=0) as file:
        file.write(pem)
        made.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        made.load_verify_locations(f"/proc/self/fd/{file.fileno()}")
    return made


def _generate() -> bytes:
    import datetime

    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ImportError as error:
        raise TuneError("Running on several nodes needs: pip install cryptography") from error

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tuneyard")])
    now, year = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=365)
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - year, now + 10 * year
    ).sign(key, hashes.SHA256())
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return certificate.public_bytes(pem) + key.private_bytes(
        pem, form, serialization.NoEncryption()
    )
