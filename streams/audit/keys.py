"""The key that signs exports. Its private half stays in a file and never reaches the log.

By default an edge makes its own in the data folder and announces the public half on the ledger,
so that any edge can list the keys of all. Edges given one `--audit-key-file` list only that.
"""

import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tokentape.schemas.base import OperatorError

_PUBLIC_PEM = re.compile(rb"-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----", re.DOTALL)


def own_key(data: Path) -> Ed25519PrivateKey:
    """The key in the data folder, made on first use."""
    path = data.expanduser() / "audit-key.pem"
    if not path.exists():
        pem = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A link appears whole or not at all, so edges that start together agree on one key.
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(pem)
                os.fsync(draft.fileno())
                with suppress(FileExistsError):
                    path.hardlink_to(draft.name)
        except OSError as error:
            raise OperatorError(f"cannot write {path}: {error.strerror}") from None
    return private_key(path)


def private_key(path: Path) -> Ed25519PrivateKey:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_pem_private_key(_read(path), password=None)
        if isinstance(key, Ed25519PrivateKey):
            return key
    raise OperatorError(
        f"{path} is not an unencrypted Ed25519 private key: "
        "make one with `openssl genpkey -algorithm ed25519`"
    )


def public_keys(path: Path) -> dict[str, Ed25519PublicKey]:
    """The keys in a file that `tokentape audit key` wrote, by name."""
    keys = {}
    for pem in _PUBLIC_PEM.findall(_read(path)):
        with suppress(ValueError, UnsupportedAlgorithm):
            if isinstance(key := serialization.load_pem_public_key(pem), Ed25519PublicKey):
                keys[name_of(key)] = key
    if not keys:
        raise OperatorError(f"{path} holds no Ed25519 public key: `tokentape audit key` prints one")
    return keys


def name_of(key: Ed25519PublicKey) -> str:
    return key.public_bytes_raw().hex()


def as_pem(names: Iterable[str]) -> bytes:
    return b"".join(
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(name)).public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        for name in names
    )


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise OperatorError(f"cannot read {path}: {error.strerror}") from None
