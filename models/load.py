"""Choose and load the engine. torch and transformers are imported only here, and only on call."""

import os
from importlib.util import find_spec
from typing import Any

from tokentape.models.engine import Engine
from tokentape.schemas.base import OperatorError
from tokentape.schemas.settings import EngineSettings

_EXTRAS = {
    "upstream": ("transformers", "jinja2", "aiohttp"),
    "worker": ("torch", "transformers", "jinja2", "psutil"),
}


def load_engine(settings: EngineSettings, *, shares_process: bool) -> Engine[Any]:
    """Blocks, and shows progress on stderr. `shares_process` says that other roles run here too."""
    extra = "upstream" if settings.upstream else "worker"
    if missing := [name for name in _EXTRAS[extra] if find_spec(name) is None]:
        raise OperatorError(f"The worker needs {missing[0]}: pip install 'tokentape[{extra}]'")
    # Or transformers says that torch is missing, which --upstream does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

    from tokentape.models.checkpoint import Checkpoint

    checkpoint = Checkpoint(settings)
    if settings.upstream:
        from tokentape.models.upstream.engine import UpstreamEngine

        return UpstreamEngine(checkpoint, settings)

    from tokentape.models.local.load import load_torch_engine

    return load_torch_engine(checkpoint, settings, shares_process=shares_process)
