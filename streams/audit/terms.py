"""The search terms of a call. Each filter is one term, so any mix of them is one intersection.

Terms are hashes that include the tenant: no user's text reaches the full-text query, and one
tenant's calls never slow another's search.
"""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b

import orjson
from pydantic_core import from_json

from tokentape.schemas.audit import CallQuery, CallRow


def term(tenant: str, *parts: str) -> str:
    return blake2b(ascii((tenant, *parts)).encode(), digest_size=8).hexdigest()


def terms_of(tenant: str, call: CallRow) -> str:
    """All but the outcome, which changes."""
    facts: set[tuple[str, ...]] = {(), ("tool", call["name"]), ("response", call["response_id"])}
    if call["batch"]:
        facts.add(("batch", call["batch"]))
    if call["conversation"]:
        facts.add(("conversation", call["conversation"]))
    for anomaly in call["anomalies"]:
        facts |= {("anomaly", "any"), ("anomaly", anomaly["name"])}
    with suppress(ValueError):  # Nothing of a malformed call's arguments may be readable.
        arguments = from_json(call["arguments"], allow_partial=True)
        facts.update(("arg", key, value) for key, value in _leaves("", arguments))
    return " ".join(term(tenant, *fact) for fact in facts)


def match(tenant: str, query: CallQuery) -> str:
    """The query in the syntax of SQLite's FTS5."""
    clauses = [
        term(tenant, name, value)
        for name in ("tool", "response", "batch", "conversation", "outcome", "anomaly")
        if (value := getattr(query, name)) is not None
    ]
    for pair in query.arg:
        key, _, value = pair.partition("=")
        spellings = {value}
        with suppress(ValueError, TypeError):  # 12.50 finds 12.5, and "a b" finds a b.
            spellings.add(_spelling(from_json(value, allow_inf_nan=False)))
        clauses.append(f"({' OR '.join(term(tenant, 'arg', key, each) for each in spellings)})")
    return " AND ".join(clauses) or term(tenant)


def _leaves(path: str, value: object) -> Iterator[tuple[str, str]]:
    """Each scalar with its dotted path. The items of a list share the list's path."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _leaves(f"{path}.{key}" if path else key, member)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(path, item)
    else:
        yield path, _spelling(value)


def _spelling(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if type(value) in (str, int) else orjson.dumps(value).decode()
