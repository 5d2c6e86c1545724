"""The parser of a turn. The worker, the processor and the audit must all make the same one."""

from tokentape.parsers import Parser, load_format
from tokentape.schemas.chat import Prompting
from tokentape.schemas.requests import Submit


def turn_parser(request: Submit, prompting: Prompting, choice: int) -> Parser:
    chat = request.chat
    return Parser(
        load_format(prompting.format),
        prompt=prompting.prompt,
        tools=chat.tools,
        tool_choice=chat.tool_choice,
        response_format=chat.response_format,
        stop=prompting.sampling.stop,
        call_seed=f"{request.id}/{request.turn}/{choice}",
        first_call=chat.earlier_calls,
    )
