import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

PemFile = str | os.PathLike[str] | None


def read_pem(path: PemFile) -> bytes | None:
    if path is None:
        return None
    pem = Path(path).read_bytes()
    if b"-----BEGIN " not in pem:
        raise ValueError(f"{path} is not a PEM file")
    return pem


@dataclass(frozen=True)
class Tls:
    """How a client secures its connections."""

    # The CA that signed the server's certificate. By default the usual public CAs are trusted.
    ca: PemFile = None
    # The client's own certificate and private key, for a server that requires them.
    certificate: PemFile = None
    key: PemFile = None
    # The name in the server's certificate, if it differs from the target's host.
    server_name: str | None = None

    def credentials(self) -> Any:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("a client's certificate and its key must be given together")
        return grpc.ssl_channel_credentials(*map(read_pem, (self.ca, self.key, self.certificate)))
