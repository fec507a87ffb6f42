import ast
import configparser
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ["storage", "actors", "extensions", "hosts"]
FLOORS = [
    "storage",
    "actors.errors",
    "actors.system",
    "actors.ledger",
    "actors.supervision",
    "actors.agent",
    "actors",
    "extensions",
    "hosts",
]
SOURCES = sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))


def floor_of(module):
    return FLOORS.index(max((each for each in FLOORS if f"{module}.".startswith(f"{each}.")), key=len))


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def nodes_that_run(node):
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from nodes_that_run(child)


def imports_of(path, running=False):
    package = path.relative_to(ROOT).parts[:-1]
    for node in (nodes_that_run if running else ast.walk)(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = package[: len(package) - node.level + 1]
            yield ".".join([*base, *filter(None, [node.module])]), [alias.name for alias in node.names]


def test_every_source_folder_is_in_the_package_list():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    folders = {"repertory." + ".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES}
    assert set(config["options"]["packages"].split()) == folders


@pytest.mark.parametrize("folder", FOLDERS)
def test_each_folder_is_marked_as_typed(folder):
    assert (ROOT / folder / "py.typed").exists()


def test_no_floor_imports_a_higher_one():
    upward = [
        f"{module_of(path)} imports {module}"
        for path in SOURCES
        for module, names in imports_of(path)
        if max(floor_of(f"{module}.{name}".lstrip(".")) for name in names) > floor_of(module_of(path))
    ]
    assert upward == []


def test_extensions_use_only_public_names():
    import repertory.actors
    import repertory.storage

    public = {"actors": repertory.actors.__all__, "storage": repertory.storage.__all__}
    private = [
        f"{module_of(path)} imports {module}.{name}"
        for path in SOURCES
        if path.is_relative_to(ROOT / "extensions")
        for module, names in imports_of(path)
        for name in names
        if module.split(".")[0] in public and name not in public.get(module, ())
    ]
    assert private == []


def test_no_modules_import_each_other_in_a_circle():
    """An import inside a function counts too. One that is only for the type checker does not."""
    modules = {module_of(path): path for path in SOURCES}
    needs = {
        importer: {
            each if (each := f"{module}.{name}".lstrip(".")) in modules else module
            for module, names in imports_of(path, running=True)
            for name in names
        }
        for importer, path in modules.items()
    }
    assert set(TopologicalSorter(needs).static_order()) >= set(modules)  # A `CycleError` names the circle.
