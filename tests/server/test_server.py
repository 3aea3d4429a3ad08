import pytest
import pytest_asyncio
import pytest_lsp
from lsprotocol import types

from tests.samples import EMPTIES_CACHE, FIXED, LEAK, LEAK_LINE, LOOP, SETUP
from tests.server.editing import COMMAND, Editor, at, edited

pytestmark = pytest.mark.asyncio(loop_scope="module")

LEAKS = [(LEAK_LINE, "TML101")]
SILENT = """\
import torch
plain = float
history = []


def score(loss):
    return plain(loss)


def train(loader):
    model = torch.nn.Linear(4, 1)
    for batch in loader:
        loss = model(batch).sum()
        loss.backward()
        history.append(score(loss))
"""
CALLS_HELPER = "from helper import score\n" + LEAK.replace("history.append(loss)", "history.append(score(loss))")


@pytest_lsp.fixture(scope="module", config=pytest_lsp.ClientServerConfig(server_command=COMMAND))
async def client(lsp_client: pytest_lsp.LanguageClient, tmp_path_factory):
    """One server for all the tests, each of which works in a repository of its own."""
    lsp_client.registered = []
    lsp_client.feature(types.CLIENT_REGISTER_CAPABILITY)(
        lambda params: lsp_client.registered.extend(params.registrations)
    )
    capabilities = pytest_lsp.client_capabilities("visual-studio-code")
    root = tmp_path_factory.mktemp("folder").as_uri()
    await lsp_client.initialize_session(types.InitializeParams(capabilities=capabilities, root_uri=root))
    yield
    await lsp_client.shutdown_session()


@pytest_asyncio.fixture(loop_scope="module")
async def editor(client):
    editor = Editor(client)
    client.messages.clear()
    yield editor
    for uri in list(editor.texts):
        editor.close(uri)
    assert not [message for message in client.messages if "unknown rule" not in message.message]


def uri_of(workspace, name="train.py"):
    return (workspace.root / name).as_uri()


async def test_a_leak_is_marked_as_it_is_typed_and_the_file_need_not_exist(editor, workspace):
    uri = editor.open(uri_of(workspace, "run[lr=1e-3] é#%41.py"), LEAK.replace("    history.append(loss)\n", ""))
    assert await editor.found(uri) == []
    editor.type(uri, at(LEAK_LINE), "    history.append(loss)\n")
    (found,) = await editor.diagnostics(uri)
    assert (found.code, found.severity, found.source) == ("TML101", types.DiagnosticSeverity.Warning, "torchmemlint")
    assert found.range == types.Range(at(LEAK_LINE, 4), at(LEAK_LINE, 24))
    start = found.related_information[0]
    assert (start.location.uri, start.location.range.start, start.message) == (uri, at(8, 4), "the graph starts here")
    editor.close(uri)
    assert await editor.found(uri) == []


async def test_every_half_typed_state_is_answered(editor, workspace):
    uri = editor.open(uri_of(workspace), LEAK)
    for column, key in enumerate('f(x["a"])'):
        editor.type(uri, at(LEAK_LINE + 1, column), key)
        (found,) = await editor.diagnostics(uri)
        assert found.code == "TML101" if column in (0, 8) else found.message.startswith("Not checked")
    for junk in ("\0", "(" * 5000, "'''", "\tif"):
        editor.type(uri, at(1), junk)
        assert await editor.found(uri) != LEAKS
        editor.type(uri, at(1), "", at(1, len(junk)))
    assert await editor.found(uri) == LEAKS


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("import torch\n\n", "import torch  # \u2028\n\f\n"),
        lambda text: text.replace("import torch\n\n", "# coding: latin-1\nimport torch\n").replace(
            "history.", "'é😀'; history."
        ),
    ],
)
async def test_the_safe_fix_is_the_one_that_check_makes(editor, workspace, saved):
    uri = editor.open(uri_of(workspace), saved(LEAK))
    fix, _ = await editor.actions(uri, LEAK_LINE)
    assert (fix.kind, fix.is_preferred, "unsafe" in fix.title) == ("quickfix", True, False)
    editor.apply(fix)
    assert (editor.texts[uri], await editor.found(uri)) == (saved(FIXED), [])


async def test_an_unsafe_fix_is_marked_and_left_out_of_fix_all(editor, workspace):
    uri = editor.open(uri_of(workspace), EMPTIES_CACHE.replace(".detach()", ""))
    fix, _ = await editor.actions(uri, LEAK_LINE + 1)
    assert (fix.title.startswith("TML403 (unsafe): "), fix.is_preferred) == (True, False)
    assert edited(editor.texts[uri], fix.edit.changes[uri]) == LEAK
    (all_safe,) = await editor.actions(uri, 1, only=["source.fixAll"])
    assert edited(editor.texts[uri], all_safe.edit.changes[uri]) == EMPTIES_CACHE
    assert await editor.actions(uri, 1) == await editor.actions(uri, LEAK_LINE, only=["refactor"]) == []


@pytest.mark.parametrize(
    ("statement", "ending"),
    [
        ("history.append(loss)", "(loss)  # torchmemlint: ignore[TML101]"),
        ("history.append(loss)  # noqa: E501", "E501  # torchmemlint: ignore[TML101]"),
        ("history.append(loss)  # torchmemlint: ignore[TML901] why", "ignore[TML901, TML101] why"),
        ("history.append(loss); \\\n    text = '''\n'''", "'''  # torchmemlint: ignore[TML101]"),
    ],
)
async def test_suppressing_on_this_line(editor, workspace, statement, ending):
    uri = editor.open(uri_of(workspace), LEAK.replace("history.append(loss)", statement))
    suppress = (await editor.actions(uri, LEAK_LINE))[-1]
    assert suppress.title == "Suppress TML101 on this line"
    editor.apply(suppress)
    assert (editor.texts[uri].endswith(ending + "\n"), await editor.found(uri)) == (True, [])


async def test_hover_shows_the_rules_page(editor, workspace):
    uri = editor.open(uri_of(workspace), LEAK + "# See TML403.\n")
    assert (await editor.hover(uri, at(LEAK_LINE, 10))).contents.value == workspace.run("explain", "TML101").out
    assert (await editor.hover(uri, at(LEAK_LINE + 1, 8))).contents.value.startswith("# TML403")
    assert await editor.hover(uri, at(3, 2)) is await editor.hover(uri_of(workspace, "closed.py"), at(1)) is None


async def test_the_projects_settings_and_baseline_apply_as_they_change(editor, workspace):
    workspace.write("train.py", LEAK)
    workspace.run("check", "--write-baseline", "old.json")
    uri = editor.open(uri_of(workspace), LEAK)
    for table, found in [
        ('ignore = ["TML1"]', []),
        ("", LEAKS),
        ('exclude = ["train.py"]', []),
        ('baseline = "old.json"', []),
    ]:
        workspace.configure(table)
        event = types.FileEvent(uri_of(workspace, "pyproject.toml"), types.FileChangeType.Changed)
        editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([event]))
        assert await editor.found(uri) == found
    editor.type(uri, at(LEAK_LINE + 1), "    torch.cuda.empty_cache()\n")
    assert await editor.found(uri) == [(LEAK_LINE + 1, "TML403")]
    assert [watch.method for watch in editor.client.registered] == [types.WORKSPACE_DID_CHANGE_WATCHED_FILES]


async def test_a_wrong_configuration_is_said_once_and_can_be_mended(editor, workspace):
    workspace.configure('select = ["TML199"]')
    uri = editor.open(uri_of(workspace), LEAK)
    for _ in range(2):
        editor.type(uri, at(2), " ")
        assert "unknown rule `TML199`" in (await editor.diagnostics(uri))[0].message
    assert ["unknown rule `TML199`" in message.message for message in editor.client.messages] == [True]
    workspace.configure("")
    editor.save(uri)
    assert await editor.found(uri) == LEAKS


async def test_a_helper_that_changes_on_disk_is_read_again(editor, workspace):
    workspace.write("helper.py", "def score(loss):\n    return loss * 2\n")
    uri = editor.open(uri_of(workspace), CALLS_HELPER)
    assert await editor.found(uri) == [(LEAK_LINE + 1, "TML101")]
    workspace.write("helper.py", "def score(loss):\n    return loss.item() * 2\n")
    editor.save(uri)
    assert await editor.found(uri) == []


async def test_an_unsaved_helper_counts_until_it_is_closed(editor, workspace):
    helper = workspace.write("helper.py", "def score(loss):\n    return loss * 2\n")
    uri = editor.open(uri_of(workspace), CALLS_HELPER)
    assert await editor.found(uri) == [(LEAK_LINE + 1, "TML101")]
    editor.type(editor.open(helper.as_uri(), helper.read_text()), at(2, 15), ".item()")
    assert await editor.found(uri) == []
    editor.close(helper.as_uri())
    assert await editor.found(uri) == [(LEAK_LINE + 1, "TML101")]


@pytest.mark.parametrize(("line", "start", "end", "typed"), [(7, 11, 16, ""), (2, 8, 13, "torch.sqrt")])
async def test_an_edit_to_a_callee_or_a_constant_reaches_a_run_that_was_silent(
    editor, workspace, line, start, end, typed
):
    uri = editor.open(uri_of(workspace), SILENT)
    assert await editor.found(uri) == []
    editor.type(uri, at(line, start), typed, at(line, end))
    expected = [found[1:] for found in workspace.found("-", stdin=editor.texts[uri].encode())]
    assert await editor.found(uri) == expected != []


async def test_a_buffer_that_was_never_saved(editor):
    assert await editor.found(editor.open("untitled:Untitled-1", LEAK)) == LEAKS


async def test_notebook_cells_are_one_program(editor, workspace):
    def change(**cells):
        document = types.VersionedNotebookDocumentIdentifier(1, uri)
        event = types.NotebookDocumentChangeEvent(cells=types.NotebookDocumentCellChanges(**cells))
        editor.client.notebook_document_did_change(types.DidChangeNotebookDocumentParams(document, event))

    uri, kinds = uri_of(workspace, "lab.ipynb"), types.NotebookCellKind
    title, setup, loop = (f"vscode-notebook-cell:/lab.ipynb#W{number}%3D" for number in range(3))
    cells = [types.NotebookCell(kinds.Markup, title), *(types.NotebookCell(kinds.Code, cell) for cell in (setup, loop))]
    items = [editor.item(title, "# A (title", "markdown"), editor.item(setup, "!ls\n" + SETUP)]
    items.append(editor.item(loop, "%%time\n" + LOOP))
    opened = types.NotebookDocument(uri, "jupyter-notebook", 0, cells)
    editor.client.notebook_document_did_open(types.DidOpenNotebookDocumentParams(opened, items))
    (found,) = await editor.diagnostics(loop)
    assert (found.range.start, found.related_information[0].location.uri) == (at(7, 4), loop)
    assert await editor.found(setup) == []

    (edit,) = (await editor.actions(loop, 7))[0].edit.changes[loop]
    typed = editor.change(loop, edit.range.start, edit.range.end, edit.new_text)
    change(text_content=[types.NotebookDocumentCellContentChanges(*typed)])
    assert (editor.texts[loop], await editor.found(loop)) == ("%%time\n" + FIXED.removeprefix(SETUP), [])

    typed = editor.change(setup, at(2), at(2), "(")
    change(text_content=[types.NotebookDocumentCellContentChanges(*typed)])
    assert (await editor.diagnostics(setup))[0].message.startswith("Not checked")
    removal = types.NotebookCellArrayChange(start=1, delete_count=1)
    change(
        structure=types.NotebookDocumentCellChangeStructure(removal, did_close=[types.TextDocumentIdentifier(setup)])
    )
    await editor.diagnostics(loop)
    assert not editor.client.diagnostics[setup]
    closed = [types.TextDocumentIdentifier(cell) for cell in (title, loop)]
    editor.client.notebook_document_did_close(
        types.DidCloseNotebookDocumentParams(types.NotebookDocumentIdentifier(uri), closed)
    )
    editor.texts.clear()
