import ast
import configparser
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ["storage", "actors", "extensions", "hosts"]
FLOORS = [
    "storage",
    "actors.errors",
    "actors.system",
    "actors.ledger",
    "actors.definitions",
    "actors.tasks",
    "actors.conversations",
    "actors.engine",
    "actors.supervision",
    "actors.views",
    "actors.api",
    "actors.workers",
    "actors.runs",
    "actors.opening",
    "actors.harness",
    "actors.hosting",
    "actors",
    "extensions",
    "hosts",
]
SOURCES = sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))


def floor_of(module):
    return FLOORS.index(max((each for each in FLOORS if f"{module}.".startswith(f"{each}.")), key=len))


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path):
    """Those inside a function count too, and so do those that are only for the type checker."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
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


def test_hosts_use_only_the_kernels_public_names_and_its_module_for_hosts():
    used = {module for path in SOURCES if path.is_relative_to(ROOT / "hosts") for module, _ in imports_of(path)}
    assert {each for each in used if each.startswith("actors")} == {"actors", "actors.hosting"}


def test_tests_reach_the_kernels_internals_through_one_module():
    private = re.compile(r"(from|import) repertory[.]actors[.]|[.]_engine[(]|[.]_opening\b")
    reaching = [path.name for path in (ROOT / "tests").rglob("*.py") if private.search(path.read_text())]
    assert reaching == ["internals.py"]


def circle_in(needs):
    """A circle among the files, or among the files and folders of any one folder."""
    graphs = {"files": needs}
    for importer, modules in needs.items():
        for module in modules:
            for depth, (ours, theirs) in enumerate(zip(importer.split("."), module.split("."), strict=False)):
                if ours != theirs:
                    graphs.setdefault(tuple(importer.split(".")[:depth]), {}).setdefault(ours, set()).add(theirs)
                    break
    try:
        for graph in graphs.values():
            TopologicalSorter(graph).prepare()
    except CycleError as error:
        return set(error.args[1])
    return None


def test_no_files_or_folders_import_each_other_in_a_circle():
    modules = {module_of(path): path for path in SOURCES}
    needs = {
        importer: {
            each if (each := f"{module}.{name}".lstrip(".")) in modules else module
            for module, names in imports_of(path)
            for name in names
        }
        for importer, path in modules.items()
    }
    assert circle_in(needs) is None


def test_a_circle_of_files_or_of_folders_is_found():
    assert circle_in({"a.x": {"a.y"}, "a.y": {"a.x"}}) == {"a.x", "a.y"}
    assert circle_in({"a.api.x": {"a.views.y"}, "a.views.z": {"a.api.w"}}) == {"api", "views"}
