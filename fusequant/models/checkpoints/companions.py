"""The files that travel with a model's weights: its tokenizer, chat templates and licences. None is ever run."""

import ast
import json
import sys
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from transformers import PreTrainedTokenizerBase
from transformers.utils.hub import CHAT_TEMPLATE_DIR, list_repo_templates

from fusequant.errors import FuseQuantError, printable
from fusequant.kernels.forcing import say_once
from fusequant.models.checkpoints.files import Origin, check_text, reading

Files = dict[str, bytes]  # by their paths in a model's folder
GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
_TOKENIZER = (
    TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt",
    "merges.txt", "tokenizer.model", "tiktoken.model", "tokenization_kimi.py", "chat_template.jinja",
    "chat_template.json",
)  # fmt: skip
PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
LICENCES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "LICENSE-MODEL", "LICENSE-CODE", "NOTICE", "USE_POLICY.md")


def is_of_tokenizer(name: str) -> bool:
    return name in _TOKENIZER or fnmatchcase(name, f"{CHAT_TEMPLATE_DIR}/*.jinja")


def _unreachable(origin: Origin) -> None:
    say_once(f"can't reach {printable(origin)}, so of its tokenizer and other files it saves only those in the cache")


def _found(origin: Origin, name: str) -> Path | None:
    try:
        return origin.find(name)
    except FuseQuantError:
        _unreachable(origin)
        return None


def copied(origin: Origin, *names: str) -> Files:
    """Those of these files that the origin has."""
    paths = {name: path for name in names if (path := _found(origin, name))}
    with reading(origin):
        for path in paths.values():
            check_text(path)
        return {name: path.read_bytes() for name, path in paths.items()}


def _templates(origin: Origin) -> list[str]:
    if origin.folder is not None:
        names = [path.name for path in (origin.folder / CHAT_TEMPLATE_DIR).glob("*.jinja")]
    else:
        options = {key: value for key, value in origin.options.items() if key in ("revision", "cache_dir", "token")}
        try:
            names = list_repo_templates(origin.name, local_files_only="local_files_only" in origin.options, **options)
        except (OSError, ValueError):
            _unreachable(origin)
            return []
    return [f"{CHAT_TEMPLATE_DIR}/{name.removesuffix('.jinja')}.jinja" for name in sorted(names)]


def _files_of(module: str, folder: tuple[str, ...] = ()) -> Iterator[str]:
    """Those that importing it would run."""
    parts = module.split(".")
    for depth in range(1, len(parts) + 1) if all(map(str.isidentifier, parts)) else ():
        stem = "/".join((*folder, *parts[:depth]))
        yield from (f"{stem}.py", f"{stem}/__init__.py")


def _imported(name: str, code: bytes) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(code))
    except (SyntaxError, ValueError, RecursionError) as error:
        raise FuseQuantError(f"the tokenizer's code in {name} is not valid Python: {error}") from error
    for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
        level, package = getattr(node, "level", 0), getattr(node, "module", None)
        for module in (f"{package}.{alias.name}" if package else alias.name for alias in node.names):
            if level or module.partition(".")[0] not in (*sys.stdlib_module_names, "transformers", "tokenizers"):
                yield from _files_of(module.removesuffix(".*"), tuple(name.split("/")[:-level]))


def tokenizer_files(origin: Origin) -> Files:
    """With the code that its config names, and all that this imports from the same folder."""
    files = copied(origin, *_TOKENIZER, *_templates(origin))
    classes = json.loads(files.get(TOKENIZER_CONFIG, "{}")).get("auto_map")
    classes = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    modules = [str(name).rpartition(".")[0] for name in (classes if isinstance(classes, list) else [classes])]
    wanted = {*(name for name in files if name.endswith(".py")), *(name for m in modules for name in _files_of(m))}
    seen: set[str] = set()
    while wanted:
        files |= (found := copied(origin, *sorted(wanted)))
        seen |= wanted
        wanted = {other for name, code in found.items() for other in _imported(name, code)} - seen
    return files


def files_of_tokenizer(tokenizer: PreTrainedTokenizerBase) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
