"""The index's answers come from syntax trees: names in comments, strings and other folders mislead none of them."""

import pytest

from torchmemlint.index import listing
from torchmemlint.index.project import Index
from torchmemlint.index.workspace import Workspace
from torchmemlint.model.options import FileResult
from torchmemlint.sources.roots import project_root, search_root

METER = """\
class Meter:
    def __init__(self):
        self.values = []
    def add(self, value):
        self.values.append(value)
    def reset(self):
        self.values.clear()
def step():
    pass
"""


def index_of(workspace, files):
    for name, text in {"meters.py": METER, **files}.items():
        workspace.write(name, text)
    known = Workspace()
    return Index(known, known.with_text(workspace.root / "meters.py", METER), FileResult())


def named(sites):
    return {(module.path.name, scope and scope.name) for module, scope in sites}


def meter_of(index):
    return index.class_info(index.checked, index.checked.outline.members["Meter"])


@pytest.mark.parametrize(
    ("files", "root", "searched"),
    [
        (["p/src/pkg/a.py", "p/pyproject.toml"], "p", "p"),
        (["p/sub/a.py", "p/sub/setup.py", "p/.git/HEAD"], "p/sub", "p/sub"),
        (["p/pkg/a.py", "p/pkg/setup.py", "p/pkg/__init__.py", "p/.git/HEAD"], "p", "p"),
        (["p/pkg/sub/a.py", "p/pkg/sub/__init__.py", "p/pkg/__init__.py"], "p", "p"),
        (["p/scripts/a.py"], "p/scripts", "p/scripts"),
        (["p/v/site-packages/timm/a.py", "p/.git/HEAD"], "p/v/site-packages", "p/v/site-packages/timm"),
    ],
)
def test_roots(tmp_path, files, root, searched):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert project_root(tmp_path / files[0]) == tmp_path / root
    assert search_root(tmp_path / files[0]) == tmp_path / searched


def test_the_callers_of_a_function_are_those_whose_imports_lead_to_it(workspace):
    index = index_of(
        workspace,
        {
            "aliased.py": "from meters import step as advance\ndef main():\n    advance()\n",
            "dotted.py": "\ufeffimport meters\nmeters.step()\n",
            "latin.py": "# coding: latin-1\nfrom meters import step\ndef étape():\n    step()\n".encode("latin-1"),
            "handed_on.py": "from meters import step\ndef main(pool):\n    pool.submit(step)\n",
            "prose.py": "# step()\nTEXT = 'from meters import step; step()'\n",
            "other/own.py": "def step():\n    pass\nstep()\n",
            "ignored.py": "from meters import step\nstep()\n",
            ".gitignore": "ignored.py",
        },
    )
    assert named(index.callers(index.checked, index.checked.outline.members["step"])) == {
        ("aliased.py", "main"),
        ("dotted.py", None),
        ("latin.py", "étape"),
        ("handed_on.py", "main"),
    }


def test_a_constructor_is_called_where_its_class_is(workspace):
    index = index_of(workspace, {"train.py": "from meters import Meter\ndef main():\n    Meter()\n"})
    assert named(index.callers(*meter_of(index).method("__init__"))) == {("train.py", "main")}


def test_who_writes_reads_and_clears_an_attribute(workspace):
    index = index_of(workspace, {"plot.py": "def draw(meter):\n    print(meter.values)\n"})
    meter = meter_of(index)
    assert named(meter.writers("values")) == {("meters.py", "__init__")}
    assert named(meter.clearers("values")) == {("meters.py", "reset")}
    assert ("plot.py", "draw") in named(index.attribute_users("values", index.checked))


def test_subclasses_and_importers_are_found_through_other_files(workspace):
    index = index_of(
        workspace,
        {
            "mean.py": "import meters\nclass Mean(meters.Meter):\n    pass\n",
            "window.py": "from mean import Mean\nclass Window(Mean):\n    pass\n",
            "other/gauge.py": "class Meter:\n    pass\nclass Gauge(Meter):\n    pass\n",
        },
    )
    assert [cls.definition.name for cls in index.subclasses(meter_of(index))] == ["Mean", "Window"]
    assert [module.path.name for module in index.importers(index.checked)] == ["mean.py"]


def test_an_object_of_unknown_class_fits_the_classes_that_have_all_that_is_asked(workspace):
    index = index_of(workspace, {"bag.py": "class Bag:\n    def add(self, item):\n        pass\n"})
    assert {cls.definition.name for cls in index.classes_fitting("add", [])} == {"Meter", "Bag"}
    assert [cls.definition.name for cls in index.classes_fitting("add", ["reset"])] == ["Meter"]


def test_fitting_classes_are_read_only_as_far_as_they_are_asked_for(workspace):
    for name in "abc":
        workspace.write(f"{name}.py", f"class {name.upper()}:\n    def add(self, item):\n        pass\n")
    workspace.write("meters.py", METER)
    known, result = Workspace(), FileResult()
    index = Index(known, known.with_text(workspace.root / "meters.py", METER), result)
    first = index.classes_fitting("add", [])
    assert [next(first).definition.name, next(first).definition.name] == ["Meter", "A"]
    assert {path.name for path in result.files} == {"a.py"}
    assert [cls.definition.name for cls in index.classes_fitting("add", [])] == ["Meter", "A", "B", "C"]
    assert [cls.definition.name for cls in first] == ["B", "C"]


def test_a_file_depends_on_the_same_paths_whatever_was_checked_before_it(workspace):
    files = {"jobs/one.py": "import shared\n", "jobs/two.py": "import shared\n", "shared.py": "import absent\n"}
    for name, text in {"pyproject.toml": "", **files}.items():
        workspace.write(name, text)

    def depended_on(known, name):
        result = FileResult()
        index = Index(known, known.with_text(workspace.root / name, files[name]), result)
        (shared,) = set(index.imported_modules(index.checked))
        assert not list(index.imported_modules(shared))
        return {path.relative_to(workspace.root).as_posix() for path in result.files}

    alone, used = depended_on(Workspace(), "jobs/two.py"), Workspace()
    depended_on(used, "jobs/one.py")
    assert depended_on(used, "jobs/two.py") == alone >= {"absent.py", "jobs/shared.py", "jobs/__init__.py"}


def test_making_room_drops_the_ir_and_keeps_the_outlines(workspace, monkeypatch):
    monkeypatch.setattr("torchmemlint.index.workspace._LOWERED_CHARACTERS", len(METER))
    workspace.write("meters.py", METER)
    known = Workspace()
    module = known.load(workspace.root / "meters.py")
    init = module.outline.members["Meter"].members["__init__"]
    [(statement, _)] = module.assigned_to(init, "self.values")

    known.make_room(METER)
    assert module.body(init)[0] is statement

    known.make_room(METER)
    assert known.load(module.path) is module
    [(again, value)] = module.assigned_to(init, "self.values")
    assert again is module.body(init)[0] is not statement
    assert module.source_of(value) == "[]"


def test_a_huge_project_is_listed_nearest_the_top(workspace, monkeypatch):
    monkeypatch.setattr(listing, "MAX_MODULES", 2)
    index = index_of(workspace, dict.fromkeys(["a/near.py", "a/b/deep.py"], "import meters\n"))
    assert [module.path.name for module in index.importers(index.checked)] == ["near.py"]
