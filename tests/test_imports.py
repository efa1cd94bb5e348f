"""Imports point one way, so that a reader can understand each part from those below it."""

import ast
import importlib.util
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from microengine import Engine, SamplingParams

ROOT = Path(__file__).parents[1]

# A module may import only from its own part, and from the parts before it.
ORDER = [
    "microengine_kernels",
    "errors",
    "outputs",
    "options",
    "config",
    "threads",
    "core.scheduler",
    "core.batch_media",
    "core.batch",
    "core.sampling",
    "text",
    "structured_output.schemas",
    "chat",
    "weights",
    "models",
    "core",
    "cuda_graphs",
    "reply_rules",
    "hybrid_cache",
    "structured_output",
    "speculation",
    "media",
    "diagnostics",
    "startup",
    "control",
    "lora",
    "kv_transfer",
    "disk_cache",
    "distributed",
    "api",
    "server",
    "bench",
    "ray",
    "cli",
    "__init__",
    "__main__",
]
OPTIONAL = {"structured_output", "hybrid_cache", "speculation", "control", "kv_transfer", "lora"}
OPTIONAL |= {"media", "distributed", "diagnostics", "server", "ray", "cli", "bench"}
OPTIONAL |= {"cuda_graphs", "reply_rules", "disk_cache"}


def part_of(module):
    package, *rest = module.split(".")
    if package != "microengine":
        return package
    if ".".join(rest[:2]) in ORDER:
        return ".".join(rest[:2])
    return rest[0] if rest[0] in ORDER or (ROOT / package / rest[0]).exists() else "__init__"


def imported_modules(module, source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def wrong_imports(module, source):
    later = ORDER[ORDER.index(part_of(module)) + 1 :]
    ours = [name for name in imported_modules(module, source) if name.startswith("microengine")]
    return [f"{module} imports {name}" for name in ours if part_of(name) in later]


def sources():
    for folder in (ROOT / "microengine", ROOT / "kernels/microengine_kernels"):
        for path in folder.rglob("*.py"):
            module = ".".join(path.relative_to(folder.parent).with_suffix("").parts)
            yield module, path.read_text()


def test_every_import_points_down():
    modules = dict(sources())
    assert {part_of(module) for module in modules} == set(ORDER)
    assert [wrong for item in modules.items() for wrong in wrong_imports(*item)] == []


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("microengine.models.decoder", "from ..core.worker.kv_cache import KVCache"),
        ("microengine.core.scheduler.plan", "from .. import batch"),
        ("microengine.core.worker.runner", "def late():\n    import microengine.api.engine"),
        ("microengine.chat.encoder", "from microengine import Engine"),
        ("microengine_kernels.rows", "from microengine.errors import one_line"),
    ],
)
def test_an_import_that_points_up_is_caught(module, source):
    assert len(wrong_imports(module, source)) == 1


def test_only_a_few_modules_stand_at_the_root():
    names = {path.stem for path in (ROOT / "microengine").glob("*.py")}
    assert names == {"__init__", "__main__", "config", "errors", "options", "outputs"}


def test_importing_the_core_imports_no_optional_folder():
    code = "import sys, microengine.core.engine; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {name.split(".")[1] for name in loaded if name.startswith("microengine.")} & OPTIONAL


def test_a_plain_call_enters_few_files_and_no_optional_folder(tiny):
    engine = Engine(tiny(), speculation="off")
    entered = set()
    sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_filename))
    try:
        engine.generate("abc", SamplingParams(max_tokens=20))
    finally:
        sys.setprofile(None)
    package = ROOT / "microengine"
    ours = [Path(name) for name in entered if Path(name).is_relative_to(package)]
    assert not {path.relative_to(package).parts[0] for path in ours} & OPTIONAL
    assert 20 < len(ours) <= 32
    assert sum(len(path.read_text().splitlines()) for path in ours) <= 4000


def test_the_docs_quote_the_step_loop_whole():
    source = (ROOT / "microengine/core/engine.py").read_text()
    loop = source[source.index("    def _step(") : source.index("\n    def step(")]
    assert textwrap.dedent(loop) in (ROOT / "docs/architecture.md").read_text()
    assert "sleep(" not in source
