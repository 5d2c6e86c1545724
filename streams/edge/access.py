"""Who is calling: keys, their tenants, and the read-only tickets that keys sign."""

import base64
import hmac
import ipaddress
import re
import time
from typing import NamedTuple

import orjson
from starlette.requests import HTTPConnection

from tokentape.schemas.base import OperatorError, Refusal
from tokentape.schemas.ids import digest
from tokentape.schemas.settings import EdgeSettings

DEFAULT_TENANT = "default"
"""Everyone's tenant on an edge with no keys, and that of a key given without one."""

_KEY_ENTRY = re.compile(r"(?:([A-Za-z0-9_.-]{1,64})\s*:\s*)?([!-9;-~]+)")


class Caller(NamedTuple):
    tenant: str
    key: str = ""
    expires_at: int | None = None
    """Set for a ticket."""
    only: tuple[str, str] | None = None
    """The kind and the name of the one thing that a ticket may read, if it is limited so."""

    @property
    def read_only(self) -> bool:
        return self.expires_at is not None

    def __repr__(self) -> str:
        return f"Caller({self.tenant!r})"


def caller(connection: HTTPConnection) -> Caller:
    found: Caller = connection.scope["caller"]
    return found


def forbidden(message: str) -> Refusal:
    return Refusal(message, status=403, code="forbidden")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class Keys:
    def __init__(self, settings: EdgeSettings) -> None:
        # By digest, so that the time a lookup takes says nothing about a key.
        self._callers: dict[str, Caller] = {}
        if settings.api_keys is not None:
            self._read("--api-keys", "entry", settings.api_keys.get_secret_value().split(","))
        if path := settings.api_keys_file:
            try:
                self._read(str(path), "line", path.read_text("utf-8-sig").splitlines())
            except (OSError, UnicodeError) as error:
                raise OperatorError(
                    f"cannot read {path} as UTF-8: {type(error).__name__}"
                ) from None

    def __bool__(self) -> bool:
        return bool(self._callers)

    def identify(self, connection: HTTPConnection) -> Caller:
        if ticket := connection.query_params.get("ticket"):
            return self._redeem(ticket)
        if not self._callers:
            return Caller(DEFAULT_TENANT)
        scheme, _, bearer = connection.headers.get("authorization", "").partition(" ")
        offered = [bearer.strip()] if scheme.lower() == "bearer" else []
        offered += connection.headers.getlist("x-api-key")
        for key in offered:
            if found := self._callers.get(_key_id(key)):
                return found
        message = "The API key is wrong." if offered else "Send an API key as a Bearer token."
        raise Refusal(message, status=401, code="invalid_api_key")

    def ticket(self, issuer: Caller, expires_at: int, only: tuple[str, str] | None) -> str:
        """Signed with the issuer's key, so that any edge can check it until that is withdrawn."""
        claims = orjson.dumps([_key_id(issuer.key), expires_at, only])
        text = base64.urlsafe_b64encode(claims).decode().rstrip("=")
        return f"{text}.{_signature(issuer.key, text)}"

    def _redeem(self, ticket: str) -> Caller:
        text, _, signature = ticket.partition(".")
        try:
            key_id, expires_at, only = orjson.loads(base64.urlsafe_b64decode(text + "=="))
            issuer = self._callers[key_id] if self._callers else Caller(DEFAULT_TENANT)
            if hmac.compare_digest(signature, _signature(issuer.key, text)):
                if expires_at > time.time():
                    return Caller(issuer.tenant, "", expires_at, only and (only[0], only[1]))
                raise Refusal("The ticket has expired.", status=401, code="ticket_expired")
        except (ValueError, TypeError, LookupError):
            pass
        raise Refusal("The ticket is not valid.", status=401, code="invalid_ticket")

    def _read(self, source: str, unit: str, entries: list[str]) -> None:
        numbered = [(n, entry.strip()) for n, entry in enumerate(entries, 1)]
        numbered = [(n, entry) for n, entry in numbered if entry and not entry.startswith("#")]
        if not numbered:  # Or a file left empty by mistake would open the edge to everyone.
            raise OperatorError(f"{source} holds no keys")
        for number, entry in numbered:
            if not (match := _KEY_ENTRY.fullmatch(entry)):
                raise OperatorError(
                    f"{source}, {unit} {number}: expected TENANT:KEY or KEY, where the key is "
                    "printable ASCII with no colon or space"
                )
            found = Caller(match[1] or DEFAULT_TENANT, match[2])
            if self._callers.setdefault(_key_id(found.key), found) != found:
                raise OperatorError(f"{source}, {unit} {number}: another tenant has this key")


def _key_id(key: str) -> str:
    return digest("api key", key)[:32]


def _signature(key: str, text: str) -> str:
    return hmac.digest(key.encode(), f"ticket {text}".encode(), "sha256").hex()
