"""The modes of the machine, whose rules are derived from a format.

between -> reasoning -> between       message.py: free text
        -> content | answer
        -> a call -> after_call       calls.py: what surrounds the arguments
           arguments                  literals.py: JSON and its dialects
           parameters                 tags.py: raw values between tags
"""

from functools import lru_cache

from tokentape.parsers.format import Format
from tokentape.parsers.machine import Machine
from tokentape.parsers.rules import calls, literals, message, tags

_MODES = message.MODES | calls.MODES | literals.MODES | tags.MODES


@lru_cache(maxsize=64)
def machine_for(format: Format, reads_calls: bool, json_answer: bool) -> Machine:
    data = format if reads_calls else Format(**{**format.to_data(), "calls": ()})
    return Machine(data, _MODES | message.JSON_ANSWER_MODES if json_answer else _MODES)
