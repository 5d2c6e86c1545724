"""A model's files, and all that both engines read from them. Nothing here needs torch."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import orjson
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm
from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer

from tokentape.models.template import ChatTemplate
from tokentape.models.vocabulary import Vocabulary
from tokentape.parsers import Format, FormatError, detect_format, load_format
from tokentape.schemas.base import Json, OperatorError
from tokentape.schemas.settings import EngineSettings

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHTS = ["model*.safetensors"]


class _SlowOnly(tqdm):
    """A progress bar that stays away when the files are cached."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1})  # type: ignore[no-untyped-call]


class Checkpoint:
    def __init__(self, settings: EngineSettings) -> None:
        self.name = settings.model
        chosen_format = _chosen_format(settings.format)
        self.folder = Path(self.name).expanduser()
        self.revision = None
        if not self.folder.is_dir():
            self.folder = self._download(_SMALL_FILES)
            self.revision = self.folder.name
        self.config = self._read_json("config.json")
        self.generation_config = self._read_json("generation_config.json")

        tokenizer = self._load_tokenizer()
        text_config = self.config.get("text_config") or self.config
        self.longest_context: int | None = text_config.get("max_position_embeddings")
        source = self._template_source(tokenizer, settings.chat_template)
        self.format = chosen_format or self._detect_format(source)
        self.vocabulary = Vocabulary(
            tokenizer.backend_tokenizer, self._stop_tokens(tokenizer), text_config.get("vocab_size")
        )
        self.template = self._template(source, tokenizer)
        shipped = files(__package__) / "templates" / f"{self.format.name}.jinja"
        is_chatml = "<|im_start|>" in source and settings.chat_template is None
        self.has_shipped_template = (
            is_chatml and not self.template.shows_tools and shipped.is_file()
        )
        if self.has_shipped_template:
            self.template = self._template(shipped.read_text("utf-8"), tokenizer)

    def fetch_weights(self) -> None:
        if self.revision is not None:
            self._download(_WEIGHTS)

    def context_length(self, settings: EngineSettings, longest: int) -> int:
        if (settings.context_length or 0) > longest:
            raise OperatorError(
                f"--context-length is {settings.context_length}, "
                f"but {self.name} takes at most {longest} tokens."
            )
        return settings.context_length or longest

    def _download(self, patterns: list[str]) -> Path:
        try:
            return Path(
                snapshot_download(
                    self.name, revision=self.revision, allow_patterns=patterns, tqdm_class=_SlowOnly
                )
            )
        except GatedRepoError as error:
            raise OperatorError(
                f"{self.name} is gated: accept its terms on Hugging Face and set HF_TOKEN."
            ) from error
        except (RepositoryNotFoundError, HFValidationError) as error:
            raise OperatorError(
                f"{self.name!r} is neither a folder nor a model on Hugging Face. "
                "Check --model, or set HF_TOKEN if it is private."
            ) from error
        except Exception as error:  # The client has no one base class for network faults.
            raise OperatorError(f"Cannot download {self.name}: {first_line(error)}") from error

    def _read_json(self, name: str) -> Json:
        path = self.folder / name
        try:
            data: Json = orjson.loads(path.read_text("utf-8-sig")) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise OperatorError(f"Cannot read {path}: {error}") from error
        return data

    def _load_tokenizer(self) -> Any:
        if not self._read_json("tokenizer_config.json"):
            raise OperatorError(
                f"{self.name} is not a chat model: it has no tokenizer_config.json."
            )
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise OperatorError(
                f"Cannot load the tokenizer of {self.name}: {first_line(error)}"
            ) from error
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise OperatorError(f"{self.name} has no tokenizer.json.")
        return tokenizer

    def _stop_tokens(self, tokenizer: Any) -> list[int]:
        found = [tokenizer.eos_token_id]
        for config in (self.generation_config, self.config):
            ids = config.get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        # Some checkpoints leave the token that ends their turns out of both.
        found += map(tokenizer.get_added_vocab().get, self.format.turn_end)
        tokens = [token for token in dict.fromkeys(found) if token is not None]
        if not tokens:
            raise OperatorError(f"{self.name} names no end-of-sequence token.")
        return tokens

    def _template_source(self, tokenizer: Any, path: Path | None) -> str:
        if path is not None:
            try:
                text = path.expanduser().read_text("utf-8-sig")
            except (OSError, ValueError) as error:
                raise OperatorError(f"Cannot read --chat-template {path}: {error}") from error
            if "messages" not in text:
                raise OperatorError(f"--chat-template {path} never reads `messages`.")
            return text
        source = tokenizer.chat_template or self._read_json("chat_template.json").get(
            "chat_template"
        )
        if isinstance(source, dict):
            source = source.get("tool_use") or source.get("default")
        if not source:
            raise OperatorError(
                f"{self.name} has no chat template. Use a chat model, or pass --chat-template."
            )
        return str(source)

    def _detect_format(self, template: str) -> Format:
        try:
            detected = detect_format(
                name=self.name,
                chat_template=template,
                response_template=self._read_json("tokenizer_config.json").get("response_template"),
                model_type=self.config.get("model_type", ""),
            )
        except FormatError as error:
            raise OperatorError(f"{self.name}: {first_line(error)}. Pass --format.") from error
        return detected or load_format("plain")

    def _template(self, source: str, tokenizer: Any) -> ChatTemplate:
        try:
            return ChatTemplate(source, dict(tokenizer.special_tokens_map), self.vocabulary)
        except TemplateSyntaxError as error:
            raise OperatorError(
                f"The chat template is not valid Jinja: line {error.lineno}: {error.message}"
            ) from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _chosen_format(name: str | None) -> Format | None:
    try:
        return load_format(name) if name else None
    except FormatError as error:
        raise OperatorError(f"--format: {first_line(error)}") from error
