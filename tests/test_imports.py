"""The layers of the source tree, held by reading its imports."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from tests.helpers.paths import ROOT

SOURCE = ROOT / "sat"

# A module may import from its own layer and from those before it.
LAYERS = [
    "sgm.errors",
    "sgm.io",
    "sgm.config",
    "sgm.recording",
    "sgm.volumes",
    "sgm.parallel",
    "sgm.kernels",
    "sgm.layers",
    "sgm.inference",
    "sgm.testing",
    "sgm.runs",
    "sgm.data.video",
    "sgm.data.synthetic",
    "sgm.data.sources",
    "sgm.data.dataset",
    "sgm.data.clips",
    "sgm.data.latents",
    "sgm.data.tasks",
    "sgm.data",
    "sgm.metrics",
    "sgm.training",
    "sgm.util",
    "vae_modules",
    "vae_modules.training",
    "vae_modules.commands",
]


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def layer(name):
    """The position of the innermost layer that holds `name`."""
    holders = [package for package in LAYERS if is_within(name, package)]
    return LAYERS.index(max(holders, key=len)) if holders else None


def imported_names(path):
    package = ".".join(path.parent.relative_to(SOURCE).parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


MODULES = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
IMPORTS = [(module, name) for module, path in MODULES.items() for name in imported_names(path)]


def test_every_module_has_a_layer():
    assert [module for module in MODULES if layer(module) is None] == ["sgm.__init__"]


def test_no_layer_imports_a_later_one():
    later = {(module, name) for module, name in IMPORTS if (layer(name) or 0) > (layer(module) or 0)}
    # The package's public names, which it imports on first use.
    assert later == {
        ("vae_modules.__init__", f"vae_modules.training.job.{name}") for name in ("train", "TrainResult")
    }


def test_the_manual_lists_the_layers_in_order():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = page.partition("## Layout")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `([\w.]+)` \|", table, re.MULTILINE) == LAYERS


def test_the_compatibility_names_are_for_users_only():
    kept = ("sgm.util", "vae_modules.utils")
    importers = {module for module, name in IMPORTS if any(is_within(name, old) for old in kept)}
    assert importers == {"vae_modules.utils"}


def strings_in(path):
    """All but the docstrings, whose examples need a model to run on."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]


def test_no_string_in_sgm_names_a_module_of_the_families():
    """What is particular to a model is for its `Family` to state."""
    strings = [text for name, path in MODULES.items() if is_within(name, "sgm") for text in strings_in(path)]
    assert not [text for text in strings if re.search(r"vae_modules\.\w", text)]


def defining_module(name):
    """The module of ours that `name` is, or is taken from."""
    parent = name.rpartition(".")[0]
    candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
    return next((module for module in candidates if module in MODULES), None)


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = {module: set() for module in MODULES}
    for module, name in IMPORTS:
        graph[module] |= {defining_module(name)} - {None}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)  # or it raises the circle


def test_one_module_calls_torch_distributed():
    callers = {module for module, name in IMPORTS if is_within(name, "torch.distributed")}
    assert callers == {"sgm.parallel.distributed"}


def test_the_library_spells_no_flag():
    """A command translates the library's `option`s. `sgm.data.synthetic` is a command of its own."""
    of_other_programs = {"--nproc_per_node", "--sort", "--check"}  # torchrun, tar and sha256sum
    library = (module for module in MODULES if is_within(module, "sgm") and module != "sgm.data.synthetic")
    flags = {
        (module, flag)
        for module in library
        for flag in re.findall(r"(?<!-)--[a-z{][\w-]*", MODULES[module].read_text(encoding="utf-8"))
    }
    assert not {(module, flag) for module, flag in flags if flag not in of_other_programs}


def test_the_source_root_does_not_shadow_swissarmytransformer():
    assert not (SOURCE / "__init__.py").exists()
