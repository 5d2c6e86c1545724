"""From Chat Completions."""

from tokentape.schemas.api.chat import ChatMessage, ChatRequest
from tokentape.schemas.base import Refusal
from tokentape.schemas.chat import Chat, Message, ToolCall
from tokentape.streams.edge.translate.draft import (
    Draft,
    format_of,
    reasoning_of,
    sampling_of,
    text_of,
    tools_of,
)


def from_chat(sent: ChatRequest) -> Draft:
    if sent.top_logprobs and not sent.logprobs:
        raise Refusal("top_logprobs needs `logprobs: true`.", param="top_logprobs")
    wanted = sent.response_format
    chat = Chat(
        messages=[_message(message, number) for number, message in enumerate(sent.messages)],
        sampling=sampling_of(
            sent,
            max_tokens=sent.max_completion_tokens or sent.max_tokens,
            stop=sent.stop,
            logit_bias=sent.logit_bias,
            logprobs=sent.top_logprobs if sent.logprobs else None,
        ),
        choices=sent.n,
        parallel_tool_calls=sent.parallel_tool_calls,
        response_format=format_of(wanted.type, wanted.json_schema) if wanted else None,
        **tools_of((tool.function for tool in sent.tools), sent.tool_choice),
        **reasoning_of(sent, sent.reasoning_effort),
    )
    echo = {"metadata": sent.metadata, "include_usage": sent.stream_options.include_usage}
    return Draft("chat", sent, chat, echo)


def _message(sent: ChatMessage, number: int) -> Message:
    if sent.content is None and sent.role != "assistant":
        param = f"messages[{number}].content"
        raise Refusal(f"{param}: a {sent.role} message needs content.", param=param)
    return Message(
        role=sent.role,
        content=sent.refusal if sent.content is None else text_of(sent.content),
        reasoning=sent.reasoning or sent.reasoning_content,
        tool_calls=[
            ToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments or "{}")
            for call in sent.tool_calls
        ],
        tool_call_id=sent.tool_call_id,
        name=sent.name,
    )
