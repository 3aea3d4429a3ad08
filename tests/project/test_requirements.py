import pytest

from tests.samples import FIXED
from torchmemlint.config.settings import Overrides, Settings
from torchmemlint.config.torch_versions import admitted_torch


def oldest(workspace, folder="."):
    return admitted(workspace, folder).oldest


def admitted(workspace, folder="."):
    return admitted_torch(Settings(Overrides()).profile(str(workspace.root / folder / "a.py")))


@pytest.mark.parametrize(
    ("line", "version"),
    [
        ("torch>=1.13", (1, 13)),
        ("Torch == 1.10.2+cu113  # pinned", (1, 10)),
        ("torch==2.1.0+cu121 --index-url https://example.com/cu121", (2, 1)),
        ("torch[opt-einsum]>=1.9,<3; python_version < '3.12'", (1, 9)),
        ("torch>=2.2; os_name == 'nt'\ntorch>=1.12; os_name != 'nt'", (1, 12)),
        ("torch~=1.11.0", (1, 11)),
        ("torch==1.*", (1, 0)),
        ("torch>=1.8.*", (1, 8)),
        ("torch>=1.13.1+cu117", (1, 13)),
        ("torch>=2.0.0a0", (2, 0)),
        ("torch (>=1.7)", (1, 7)),
        ("torch==1.12.1 \\\n    --hash=sha256:00 \\\n    --hash=sha256:11", (1, 12)),
        ("torch @ https://example.com/cu117/torch-1.13.1%2Bcu117-cp310-cp310-linux_x86_64.whl", (1, 13)),
        ("./wheels/torch-1.9.0-cp39-none-any.whl", (1, 9)),
        ("torch>1.13.1", (2, 0)),
        ("torch>1.13", (1, 13)),
        ("torch>1.6.1", (1, 7)),
        ("torch<2", (1, 13)),
        ("torch<=1.8.1", (1, 8)),
        ("torch<3", None),
        ("torch!=1.12.0", None),
        ("torch", None),
        ("torch>=", None),
        ("# torch==1.4\ntorchvision==0.5\ntorch-geometric==1.7\npytorch-lightning==1.2", None),
    ],
)
def test_requirement_lines(workspace, line, version):
    workspace.write("requirements.txt", f"numpy\n{line}\n")
    assert oldest(workspace) == version


@pytest.mark.parametrize(
    ("name", "content", "is_held"),
    [
        *(
            ("requirements.txt", f"torch{cap}", True)
            for cap in ("==1.13.1+cu117", ">=1.7,<2", "~=1.11", "<=1.12", "==1.*")
        ),
        *(("requirements.txt", f"torch{floor}", False) for floor in (">=1.7", ">=1.7,<3", ">1.7,!=2.0.0", "==2.1", "")),
        ("requirements.txt", "torch>=1.7\ntorch<2", True),
        ("requirements.txt", "torch>=1.7; os_name == 'nt'\ntorch<2; os_name != 'nt'", False),
        ("requirements.txt", "torch==1.12\ntorch==2.1", False),
        ("pyproject.toml", '[tool.poetry.dependencies]\ntorch = "^1.12"', True),
        ("pyproject.toml", '[tool.poetry.dependencies]\ntorch = "^1.12 || ^2.0"', False),
        ("pyproject.toml", '[tool.torchmemlint]\ntorch-version = "1.12"', True),
        ("environment.yml", "dependencies:\n  - pytorch=1.12", True),
        ("environment.yml", "dependencies:\n  - pytorch>=1.7,<2", True),
        ("environment.yml", "dependencies:\n  - pytorch>=1.7", False),
    ],
)
def test_a_pin_or_a_cap_is_told_from_an_old_floor(workspace, name, content, is_held):
    workspace.write(name, content)
    assert admitted(workspace).is_held_below_2 is is_held


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("requirements.txt", "# torch>=1.7\nnumpy\ntorch>=1.7\n", 3),
        ("pyproject.toml", '[project]\n# torch>=1.7\ndependencies = [\n  "torch>=1.7",\n]', 4),
        ("pyproject.toml", '[tool.poetry.dependencies]\npython = "^3.8"\n\ntorch = ">=1.7"', 4),
        ("setup.cfg", "[options]\ninstall_requires =\n    numpy\n    torch>=1.7  # old\n", 4),
        ("setup.py", 'setup(\n    install_requires=["torch>=1.7"],\n)', 2),
        ("environment.yml", "dependencies:\n  - pytorch>=1.7", 2),
        ("requirements.txt", "torch==1.7", None),
        ("requirements.txt", "torch>=2", None),
    ],
)
def test_an_old_floor_has_a_place(workspace, name, content, line):
    path = workspace.write(name, content)
    floor = Settings(Overrides()).old_torch_floor(str(workspace.root / "src/a.py"))
    assert floor == (line and ("torch>=1.7", str(path), line))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_requirements_in_any_encoding(workspace, encoding):
    workspace.write("requirements.txt", "torch==1.13.1\r\n# é\r\n".encode(encoding))
    assert oldest(workspace) == (1, 13)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pyproject.toml", '[project]\ndependencies = ["torch>=1.12"]'),
        ("pyproject.toml", '\ufeff[project.optional-dependencies]\r\ntrain = ["torch>=1.12"]\r\n'),
        ("pyproject.toml", '[dependency-groups]\ndev = [{ include-group = "a" }, "torch>=1.12"]'),
        ("pyproject.toml", '[tool.poetry.dependencies]\ntorch = "^1.12 || ^2.0"'),
        ("pyproject.toml", '[tool.poetry.dependencies]\ntorch = [{ version = "1.12.1+cpu" }, { version = ">=2,<3" }]'),
        ("setup.cfg", "[options]\ninstall_requires =\n    numpy\n    torch>=1.12\n"),
        ("setup.py", 'setup(install_requires=["torch>=1.12"])  # "torch>=1.4"'),
        ("requirements/base.txt", "torch>=1.12"),
        ("dev-requirements.in", "torch>=1.12"),
        ("environment.yml", "dependencies:\n  - pytorch-cuda=11.7\n  - pytorch::pytorch=1.12.1=py3.9_0\n"),
    ],
)
def test_places_that_declare_torch(workspace, name, content):
    workspace.write(name, content)
    workspace.write("src/pkg/a.py")
    assert oldest(workspace, "src/pkg") == (1, 12)


def test_includes_are_followed_and_may_form_a_cycle(workspace):
    workspace.write("requirements.txt", "-r deps/a.txt\n-r missing.txt\n")
    workspace.write("deps/a.txt", "--requirement=../requirements.txt\ntorch>=1.11\n")
    assert oldest(workspace) == (1, 11)


def test_a_promise_outranks_a_pin_and_the_nearest_folder_wins(workspace):
    workspace.write("pyproject.toml", '[project]\ndependencies = ["torch>=1.13"]')
    workspace.write("requirements.txt", "torch==2.4.0")
    workspace.write("examples/requirements.txt", "torch==2.2.0")
    workspace.write("../requirements.txt", "torch==1.0")
    assert (oldest(workspace), oldest(workspace, "examples")) == ((1, 13), (2, 2))


def test_a_bare_zero_grad_follows_the_flag_then_the_configuration_then_the_requirement(workspace):
    flagged = [("train.py", 11, "TML401")]
    workspace.write("train.py", FIXED)
    assert workspace.found() == []
    workspace.write("requirements.txt", "torch>=1.13\n")
    assert workspace.found() == flagged
    workspace.configure('torch-version = "2.0"')
    assert workspace.found() == []
    assert workspace.found("--torch-version", "1.10") == flagged


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("opt.zero_grad(); loss = net(x).sum()", [("a.py", "warning"), ("b.py", "warning")]),
        ("loss = net(x).sum(); opt.zero_grad()", [("a.py", "note")]),
        ("loss = net(x).sum(); opt.zero_grad(); print(net.weight.grad.norm())", [("a.py", "note")]),
    ],
)
def test_under_a_pin_calls_after_the_forward_pass_share_one_note(workspace, body, expected):
    workspace.write("requirements.txt", "torch==1.13.1\n")
    setup = "import torch\nnet = torch.nn.Linear(2, 2)\nopt = torch.optim.SGD(net.parameters())\n"
    for name in ("a.py", "b.py"):
        workspace.write(name, f"{setup}for x in loader:\n    {body}\n    loss.backward()\n    opt.step()\n")
    found = workspace.report()["findings"]
    assert [(each["path"], each["level"]) for each in found] == expected


def test_the_one_note_on_an_old_floor_shows_the_requirement(workspace):
    workspace.write("requirements.txt", "numpy\ntorch>=1.7\n")
    for name in ("a.py", "b.py"):
        workspace.write(name, FIXED)
    (note,) = workspace.report()["findings"]
    assert (note["level"], note["flow"][0]["path"], note["flow"][0]["line"]) == ("note", "requirements.txt", 2)
    assert " 2 | torch>=1.7" in workspace.run("check", "--show-notes").out


@pytest.mark.parametrize(
    ("main", "beside", "version"),
    [
        ("torch", "requirements_export.txt", None),
        ("torch>=2.1", "requirements-old.txt", (2, 1)),
        ("torch", "constraints.txt", (1, 13)),
        ("torchvision", "requirements-gpu.txt", (1, 13)),
        ("-r requirements-gpu.txt", "requirements-gpu.txt", (1, 13)),
    ],
)
def test_the_main_requirements_file_outranks_those_beside_it(workspace, main, beside, version):
    workspace.write("requirements.txt", main)
    workspace.write(beside, "torch==1.13.1")
    assert oldest(workspace) == version
