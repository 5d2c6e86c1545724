"""The pure core of the parser: `(state, piece) -> (state, operations)`.

A machine is a table of modes, each a list of rules. Nothing particular to a request lives here:
call numbers, tool schemas and stop strings belong to `Parser`, which carries out the operations.

A step depends on nothing but the state and the piece, and states are few, so steps are remembered.
A state becomes a dict from piece to step, which makes the usual token a single lookup.

Threads may share a machine. A step never changes, and each use of a dict is a single operation, so
the worst that a race can do is to work out a step twice.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tokentape.parsers.format import Format
from tokentape.parsers.patterns import CUT, MORE, STOPPED, Pattern, compile_choice

# An operation is (code, text, number). A number called `age` counts tokens back from the newest.
REASONING, CONTENT, ARGUMENTS = "reasoning", "content", "call_args"  # Text of that kind.
THINK, THOUGHT = "think", "thought"  # Reasoning begins, or ends, at `age`.
DRAFT = "draft"  # The text is a call marker inside reasoning, from `age`.
START, END = "start", "end"  # A call with this name, or this status, at `age`.
UNNAMED, RAW, NAME = "unnamed", "raw", "name"  # A call whose name comes last, and its raw text.
TRIAL, TRIED = "trial", "tried"  # A value that only its end can type; the types it may have.
ENCODED = "encoded"  # Part of a JSON string that holds the arguments.

# Questions stop a step until the parser gives a number.
ASK_TYPES = "ask_types"  # Which types has this key? The number is what the markup says of it.
ASK_KEY = "ask_key"  # Is this a key that the call still lacks?
ASK_TOOL = "ask_tool"  # Has the request a tool of this name?
ASK_DECODED = "ask_decoded"  # Did the encoded string hold a JSON object?

MAX_REMEMBERED_STEPS = 100_000
EAGER_STEPS, LATER_ONE_IN = 12_000, 8
"""Past the first, only some new steps are kept: a common piece soon is, and most rare ones not."""
MAX_REMEMBERED_TEXT = 160

Operation = tuple[str, str, int]
Node = dict[str | int | None, Any]  # Maps a piece or an answer to its Step, and None to the State.
_ENDING_KEYS = {STOPPED: -1, CUT: -2}  # In a node, where answers are never negative.
Step = tuple[Node, str | None, str, tuple[Operation, ...]]  # With the code and text, if just one.

_SURROGATE = re.compile("[\ud800-\udfff]")


class State(NamedTuple):
    mode: str
    variant: int = 0  # Which of the format's reasoning regions or call forms is open.
    types: int = 0  # What the open raw value may be.
    stack: str = ""  # What the open JSON containers await.
    begun: bool = False  # The open call has arguments already.
    unnamed: bool = False
    framing: str = ""  # White space to drop if it comes next.
    held: str = ""
    ages: tuple[int, ...] = (0,)  # Of the last character read, then of each one held.


class Run:
    """A state while it reads one piece. Rules act on this."""

    def __init__(self, format: Format, state: State, piece: str, sentinel: str) -> None:
        self.format = format
        self.mode, self.variant, self.types, self.stack = state[:4]
        self.begun, self.unnamed, self.framing = state[4:7]
        self.text = state.held + piece
        self.ages = state.ages + (0,) * len(piece)
        self.sentinel = sentinel
        self.start = self.position = 0  # Around the last match.
        self.captures: dict[str, str] = {}
        self.operations: list[Operation] = []
        self.asking = False
        self.answer = 0

    @property
    def ended(self) -> bool:
        return self.sentinel != MORE

    @property
    def cut(self) -> bool:
        return self.sentinel == CUT

    @property
    def matched(self) -> str:
        return self.text[self.start : self.position]

    @property
    def first_age(self) -> int:
        """The age of the last match, less its leading white space."""
        first = self.position - len(self.matched.lstrip())
        return self.ages[min(first + 1, len(self.text))]

    @property
    def last_age(self) -> int:
        return self.ages[self.position]

    def emit(self, code: str, text: str) -> None:
        if self.operations and self.operations[-1][0] == code:
            text = self.operations.pop()[1] + text
        if text:
            self.operations.append((code, text, 0))

    def signal(self, code: str, text: str = "", number: int = 0) -> None:
        self.operations.append((code, text, number))

    def ask(self, code: str, key: str, number: int, mode: str) -> None:
        """Stop until the answer comes. That mode's `otherwise` finds it in `answer`."""
        self.signal(code, key, number)
        self.mode, self.asking = mode, True

    def read_to(self, position: int) -> None:
        self.start, self.position = self.position, position
        if self.unnamed:
            self.emit(RAW, self.matched)

    def state(self) -> State:
        return State(
            self.mode,
            self.variant,
            self.types,
            self.stack,
            self.begun,
            self.unnamed,
            self.framing,
            self.text[self.position :],
            self.ages[self.position :],
        )


Action = Callable[[Run], None]
Rule = tuple[Pattern, Action]


def ignore(run: Run) -> None:
    pass


def goto(mode: str, framing: str = "") -> Action:
    def action(run: Run) -> None:
        run.mode, run.framing = mode, framing

    return action


class Mode:
    """Rules in order of priority.

    With `text`, the rules are searched for, what lies before them goes to `text`, and `otherwise`
    acts when the output ends. Without it, a rule must match at once, or `otherwise` acts.
    """

    def __init__(
        self, rules: Sequence[Rule], otherwise: Action = ignore, text: Action | None = None
    ) -> None:
        regex = compile_choice([pattern for pattern, _ in rules])
        self.find = regex.search if text else regex.match
        self.otherwise, self.text = otherwise, text
        self.rules: dict[str | None, tuple[Action, list[tuple[str, int]]]] = {}
        groups: list[tuple[str, int]] = []
        for group, number in regex.groupindex.items():
            name, _, rule = group.rpartition("_")
            if name == "rule":
                groups = []
                self.rules[group] = rules[int(rule)][1], groups
            else:
                groups.append((name, number))


class Context(NamedTuple):
    """What a mode's rules may depend on."""

    format: Format
    variant: int
    types: int


ModeTable = dict[str, Callable[[Context], Mode]]


class Machine:
    def __init__(self, format: Format, table: ModeTable) -> None:
        self._format, self._table = format, table
        self._modes: dict[tuple[str, int, int], Mode] = {}
        self._nodes: dict[State, Node] = {}
        self._remembered = self._worked_out = 0

    def node(self, state: State) -> Node:
        if len(state.held) > MAX_REMEMBERED_TEXT:
            return {None: state}
        node = self._nodes.get(state)
        if node is None:
            self._count()
            node = self._nodes[state] = {None: state}
        return node

    def next_token(self, node: Node, piece: str) -> Step:
        """Work out a step that the node does not hold yet."""
        state = node[None]
        state = State._make((*state[:-1], tuple([age + 1 for age in state.ages])))
        step = self._step(self._run(state, piece, MORE))
        self._worked_out += 1
        is_wanted = self._remembered < EAGER_STEPS or self._worked_out % LATER_ONE_IN == 0
        if is_wanted and len(piece) + len(step[0][None].held) <= MAX_REMEMBERED_TEXT:
            self._count()
            node[piece] = step
        return step

    def same_token(self, node: Node, piece: str) -> Step:
        return self._step(self._run(node[None], piece, MORE))

    def answer(self, node: Node, answer: int, sentinel: str) -> Step:
        """Go on after a question."""
        if sentinel == MORE and (known := node.get(answer)):
            step: Step = known
            return step
        run = self._run(node[None], "", sentinel)
        run.answer = answer
        self._mode(run).otherwise(run)
        step = self._step(run)
        if sentinel == MORE:
            self._count()
            node[answer] = step
        return step

    def finish(self, node: Node, sentinel: str) -> Step:
        step: Step | None = node.get(_ENDING_KEYS[sentinel])
        if step is None:
            self._count()
            step = self._step(self._run(node[None], "", sentinel))
            node[_ENDING_KEYS[sentinel]] = step
        return step

    def _count(self) -> None:
        self._remembered += 1
        if self._remembered > MAX_REMEMBERED_STEPS:
            nodes, self._nodes, self._remembered = self._nodes, {}, 0
            # Parsers still stand on some of these nodes, which would keep all the rest alive.
            for node in nodes.copy().values():
                for symbol in node.copy():
                    if symbol is not None:
                        node.pop(symbol, None)

    def _run(self, state: State, piece: str, sentinel: str) -> Run:
        clean = piece if piece.isascii() else _SURROGATE.sub("\ufffd", piece)
        return Run(self._format, state, clean, sentinel)

    def _mode(self, run: Run) -> Mode:
        key = run.mode, run.variant, run.types
        mode = self._modes.get(key)
        if mode is None:
            context = Context(self._format, run.variant, run.types)
            mode = self._modes[key] = self._table[run.mode](context)
        return mode

    def _step(self, run: Run) -> Step:
        padded = run.text + run.sentinel
        while not run.asking and self._advance(run, padded):
            pass
        operations = tuple(run.operations)
        code, text, _ = operations[0] if len(operations) == 1 else (None, "", 0)
        return self.node(run.state()), code, text, operations

    def _advance(self, run: Run, padded: str) -> bool:
        """Apply one rule. False means that the text is used up."""
        size = len(run.text)
        while run.framing:
            if padded[run.position] == MORE:
                return False
            present = padded[run.position] == run.framing[0]
            run.position += present
            run.framing = run.framing[1:] if present else ""

        mode = self._mode(run)
        match = mode.find(padded, run.position)
        start = min(match.start(), size) if match else size
        if mode.text and start > run.position:
            run.read_to(start)
            mode.text(run)
        if match is None or match.end() > size:
            if match is not None and not run.ended:
                return False
            run.start = run.position
            mode.otherwise(run)
            return mode.text is None

        action, groups = mode.rules[match.lastgroup]
        end, run.captures = match.end(), {}
        for name, number in groups:
            if (text := match[number]) is not None:
                run.captures[name] = text
                if name == "ahead":
                    end = min(end, match.start(number))
        run.read_to(end)
        action(run)
        return True
