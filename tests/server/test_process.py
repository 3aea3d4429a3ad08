import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.samples import CHECKOUT, LEAK, tool
from tests.server.editing import COMMAND


def test_the_server_ends_when_its_editor_is_gone():
    run = subprocess.run([*COMMAND, "--stdio"], input=b"", capture_output=True, timeout=120)
    assert (run.returncode, run.stdout, run.stderr) == (1, b"", b"")


def test_in_neovim_with_the_manuals_set_up(workspace, tmp_path):
    pages = "".join(page.read_text("utf-8") for page in (CHECKOUT / "docs").glob("*.md"))
    (set_up,) = re.findall(r"```lua\n(.*?)```", pages, re.DOTALL)
    workspace.write("train.py", LEAK.replace("    history.append(loss)\n", ""))
    homes = {f"XDG_{kind}_HOME": str(tmp_path) for kind in ("CONFIG", "DATA", "STATE", "CACHE")}
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    init = workspace.write("../init.lua", set_up)
    command = [tool("nvim"), "--headless", "-n", "-u", init, "-l", Path(__file__).with_name("neovim.lua")]
    run = subprocess.run(command, env={**os.environ, **homes, "PATH": path}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    seen = json.loads(run.stdout)
    assert (seen["code"], seen["marked"], seen["hover"][:8]) == ("TML101", "history.append(loss.detach())", "# TML101")
