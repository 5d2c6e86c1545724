"""Command-line options made from settings classes, so that each setting is declared once."""

import functools
import inspect
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import Settings


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter that is a `Settings` class with an option for each of its fields."""
    signature = inspect.signature(command, eval_str=True)
    classes = {
        name: parameter.annotation
        for name, parameter in signature.parameters.items()
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Settings)
    }
    fields = {name: field for cls in classes.values() for name, field in cls.model_fields.items()}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {
            name: value.value if isinstance(value, Enum) else value
            for name in fields
            if (value := arguments.pop(name)) is not None
        }
        command(**arguments, **{name: _build(cls, given) for name, cls in classes.items()})

    parameters = [
        *(
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for name, parameter in signature.parameters.items()
            if name not in classes
        ),
        *(_option(name, field) for name, field in fields.items()),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _build(cls: type[Settings], given: dict[str, Any]) -> Settings:
    try:
        return cls(**{name: value for name, value in given.items() if name in cls.model_fields})
    except ValidationError as error:
        fault = error.errors()[0]
        message = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise OperatorError(message) from None
        name = str(fault["loc"][0])
        source = f"--{name.replace('_', '-')}" if name in given else f"TOKENTAPE_{name.upper()}"
        raise OperatorError(f"{source}: {message}") from None


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    kind: Any = field.annotation
    if isinstance(kind, UnionType):
        kind = next(member for member in get_args(kind) if member is not NoneType)
    if get_origin(kind) is Literal:
        kind = _choices(name, get_args(kind))
    elif kind not in (bool, int, float, Path):
        kind = str
    # The option defaults to None so that the variable, and then the field's default, can apply.
    option = typer.Option(
        help=field.description,
        show_default=False if field.default is None else str(field.default),
        rich_help_panel="Settings, also read from TOKENTAPE_NAME variables",
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


def _choices(name: str, words: tuple[str, ...]) -> Any:
    return Enum(name, {word: word for word in words})
