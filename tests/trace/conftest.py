import runpy
import sys
import textwrap

import pytest

from tests.trace.forking import forked
from tests.trace.running import PRELUDE, Traced
from torchmemlint.evidence.capture import complete
from torchmemlint.tracer.settings import Settings


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a script that starts with a small model, in the working directory."""
    monkeypatch.chdir(tmp_path)

    def write(body, name="train.py", prelude=PRELUDE):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(body))
        return path

    return write


@pytest.fixture
def explored(write):
    """Traces a script as `trace` does with no flags."""
    pytest.importorskip("torch")
    return lambda body, prelude=PRELUDE, **settings: forked(write(body, prelude=prelude), **settings)


class _Enough(BaseException):
    pass


@pytest.fixture
def traced(write):
    """Traces a script in this process, which spares each test an import of torch."""
    pytest.importorskip("torch")
    from torchmemlint.tracer.session import Session

    def traced(body, prelude=PRELUDE, **settings):
        path = write(body, prelude=prelude)
        previous = sys.gettrace()
        captures = []

        def on_enough():
            captures.append(session.capture("enough"))
            raise _Enough

        session = Session(Settings(**settings), on_enough=on_enough)
        variables = None
        session.start()
        try:
            variables = runpy.run_path(str(path), run_name="__main__")
        except _Enough:
            pass
        finally:
            captures.append(session.stop())
            sys.settrace(previous)
        assert captures[0]["processes"][0]["problems"] == []
        return Traced(complete(captures[0]), variables)

    return traced
