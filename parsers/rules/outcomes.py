"""How a call ends, wherever in it that happens."""

from tokentape.parsers.machine import END, Run


def end_call(run: Run, status: str) -> None:
    run.signal(END, status, 0 if status == "truncated" else run.last_age)
    # Without a name it was no call after all, and the rest of it is content too.
    run.mode, run.variant = ("content", 0) if run.unnamed else ("after_call", run.variant)
    run.types, run.stack, run.begun, run.unnamed = 0, "", False, False


def fail(run: Run) -> None:
    """The text cannot go on as a call."""
    if run.ended:
        run.read_to(len(run.text))
    if run.ended or run.unnamed:
        # With neither a marker nor a name, what was cut is more likely an answer in JSON.
        answer = run.unnamed and run.format.calls[run.variant].only_at_start
        end_call(run, "truncated" if run.cut and not answer else "malformed")
    else:
        run.mode, run.types, run.stack, run.begun = "malformed", 0, "", False
