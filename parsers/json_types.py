"""Which JSON types a schema allows, as a bit mask. Raw values are typed by these."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

STRING, NULL, BOOLEAN, INTEGER, FRACTION, OBJECT, ARRAY = (1 << bit for bit in range(7))
ANY = (1 << 7) - 1
FIRM = 1 << 7  # On a hint: the markup's word counts for more than the schema's.

BY_NAME = {
    "string": STRING,
    "null": NULL,
    "boolean": BOOLEAN,
    "integer": INTEGER,
    "number": INTEGER | FRACTION,
    "object": OBJECT,
    "array": ARRAY,
}
_BY_CLASS = {
    str: STRING,
    type(None): NULL,
    bool: BOOLEAN,
    int: INTEGER,
    float: INTEGER | FRACTION,
    dict: OBJECT,
    list: ARRAY,
}
_MAX_DEPTH = 32

Schema = Any  # Users' schemas are read as they come: nothing here raises on a bad one.


def resolve(reference: object, root: Schema) -> Schema:
    """What a local `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for part in reference.split("/")[1:]:
        key = unquote(part).replace("~1", "/").replace("~0", "~")
        if isinstance(root, list):
            root = {str(position): item for position, item in enumerate(root)}
        root = root.get(key) if isinstance(root, dict) else None
    return root


def branches(schema: Mapping[str, Any], *keywords: str) -> list[Schema]:
    lists = [schema.get(keyword) for keyword in keywords]
    return [branch for found in lists if isinstance(found, list) for branch in found]


def value_type(value: object) -> int:
    return _BY_CLASS.get(type(value), 0)


def allowed_types(
    schema: Schema, root: Schema, known: dict[int, int] | None = None, depth: int = 0
) -> int:
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return ANY
    names = schema.get("type")
    if len(schema) == 1 and isinstance(names, str):
        return BY_NAME.get(names, ANY)
    known = {} if known is None else known
    if id(schema) in known:
        return known[id(schema)]
    known[id(schema)] = 0  # A cycle adds no type.

    def of(branch: Schema) -> int:
        return allowed_types(branch, root, known, depth + 1)

    choices = [
        [BY_NAME.get(str(n), ANY) for n in ([names] if isinstance(names, str) else [])],
        [BY_NAME.get(str(name), ANY) for name in branches(schema, "type")],
        [value_type(value) for value in branches(schema, "enum")],
        [value_type(schema["const"])] if "const" in schema else [],
        [of(branch) for branch in branches(schema, "anyOf", "oneOf")],
        [of(resolve(schema["$ref"], root))] if "$ref" in schema else [],
        *([of(branch)] for branch in branches(schema, "allOf")),
    ]
    types = ANY
    for options in filter(None, choices):
        union = 0
        for option in options:
            union |= option
        types &= union
    if types == ANY and ("properties" in schema or "items" in schema):
        types = OBJECT if "properties" in schema else ARRAY
    known[id(schema)] = types | (NULL if schema.get("nullable") is True else 0)
    return known[id(schema)]


def _object_parts(root: Schema) -> Iterator[dict[str, Any]]:
    """The schema, and every schema that it is composed of."""
    pending, seen = [root], set()
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            if not schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf")):
                pending += branches(schema, "allOf", "anyOf", "oneOf")
                pending.append(resolve(schema.get("$ref"), root))


def parameter_types(root: Schema) -> dict[str, int]:
    """The types of each declared parameter. The key "" stands for all the others."""
    table: dict[str, int] = {}
    for schema in _object_parts(root):
        if isinstance(properties := schema.get("properties"), dict):
            for key, value in properties.items():
                table[key] = table.get(key, 0) | allowed_types(value, root)
        if isinstance(others := schema.get("additionalProperties"), dict):
            table[""] = allowed_types(others, root)
    return table


def hinted_types(is_string: str | None, type_name: str | None) -> int:
    """What a parameter's own markup says of its value, or 0."""
    if is_string:
        return FIRM | (STRING if is_string == "true" else ANY & ~STRING)
    return BY_NAME.get((type_name or "").partition("[")[0].strip(), 0)


def chosen_types(declared: int, hint: int) -> int:
    """How to read a raw value. One that nothing gives a type stays a string."""
    if hint & FIRM:
        return (hint & declared) or hint & ANY
    return (hint & declared) or (declared if 0 < declared < ANY else STRING)


def scalar_fits(json: str, types: int) -> bool:
    if json[0].isalpha():
        return bool(types & (NULL if json == "null" else BOOLEAN))
    return bool(types & (INTEGER if json.lstrip("-").isdigit() else FRACTION))
