"""Writes docs/settings.md from the settings classes. Usage: python -m tests.docs.settings_page"""

from typing import Literal, get_args, get_origin

from tests.support.service import ROOT
from tokentape.schemas import settings

PAGE = ROOT / "docs" / "settings.md"
HEAD = """# Settings

Each setting is an option and a variable: `--max-open` is also `TOKENTAPE_MAX_OPEN`. An option wins
over a variable, and a command ignores the variables that are not its own. Give secrets as variables
or files, since other users of a machine can see a command's options.
"""
SECTIONS = {
    settings.LogSettings: ("The log", "`serve`, `worker`, `processor` and `edge`"),
    settings.EngineSettings: ("The model", "`serve` and `worker`"),
    settings.WorkerSettings: ("The worker", "`serve` and `worker`"),
    settings.JobSettings: ("Batch jobs", "`serve` and `processor`"),
    settings.EdgeSettings: ("The edge", "`serve` and `edge`"),
    settings.MonitorSettings: ("Monitoring", "`serve`, `worker`, `processor` and `edge`"),
    settings.ClientSettings: ("Clients", "`chat`, `tail`, `batch`, `tools` and `audit`"),
}


def row(name, field):
    default = {None: "", "True": "on", "False": "off"}.get(
        None if field.default is None else str(field.default), f"`{field.default}`"
    )
    meaning = field.description
    if get_origin(field.annotation) is Literal:
        meaning += " One of " + ", ".join(f"`{one}`" for one in get_args(field.annotation)) + "."
    return f"| `--{name.replace('_', '-')}` | {default} | {meaning} |\n"


def page():
    assert set(SECTIONS) == set(settings.Settings.__subclasses__())
    parts = [HEAD]
    for cls, (title, commands) in SECTIONS.items():
        parts.append(f"\n## {title}\n\nFor {commands}.\n\n")
        parts.append("| Option | Default | Meaning |\n|---|---|---|\n")
        parts += [row(name, field) for name, field in cls.model_fields.items()]
    return "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
