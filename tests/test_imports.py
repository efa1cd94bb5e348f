"""Imports point one way, so that a reader can understand each part from those below it."""

import ast
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# A module may import only from its own part, and from the parts before it.
ORDER = [
    "microengine_kernels",
    "errors",
    "outputs",
    "config",
    "scheduler",
    "batch",
    "text",
    "sampling",
    "chat",
    "weights",
    "models",
    "lora",
    "media",
    "worker",
    "speculation",
    "updates",
    "distributed",
    "engine",
    "transfer",
    "server",
    "bench",
    "ray",
    "cli",
    "__init__",
    "__main__",
]


def part_of(module):
    package, _, rest = module.partition(".")
    if package == "microengine":
        part = rest.partition(".")[0]
        return part if part in ORDER or (ROOT / package / part).exists() else "__init__"
    return package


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
        ("microengine.models.decoder", "from ..worker.kv_cache import KVCache"),
        ("microengine.scheduler.plan", "from .. import batch"),
        ("microengine.worker.worker", "def late():\n    import microengine.engine.core"),
        ("microengine.chat.encoder", "from microengine import Engine"),
        ("microengine_kernels.rows", "from microengine.errors import one_line"),
    ],
)
def test_an_import_that_points_up_is_caught(module, source):
    assert len(wrong_imports(module, source)) == 1


def test_only_a_few_modules_stand_at_the_root():
    names = {path.stem for path in (ROOT / "microengine").glob("*.py")}
    assert names == {"__init__", "__main__", "batch", "config", "errors", "outputs"}


@pytest.mark.parametrize("part", ["server", "ray", "cli"])
def test_those_above_the_engine_use_none_of_its_private_members(part):
    for path in (ROOT / "microengine" / part).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        names |= {node.name for node in nodes if isinstance(node, ast.alias)}
        assert not names & {"_core", "_thread", "EngineCore", "EngineThread"}, path
