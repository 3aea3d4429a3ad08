"""What the editor offers to do about a finding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from lsprotocol import types

from torchmemlint.edits.apply import FixError, apply_fixes
from torchmemlint.engine.suppression import suppressing_edit
from torchmemlint.model.catalog import UNUSED_SUPPRESSION
from torchmemlint.model.findings import Finding, Fix
from torchmemlint.server.buffers import Buffer
from torchmemlint.server.diagnostics import diagnostic, findings_at
from torchmemlint.server.linter import Checked
from torchmemlint.sources.document import Document

QUICK_FIX = types.CodeActionKind.QuickFix.value
FIX_ALL = "source.fixAll.torchmemlint"


def has_actions(checked: Checked, request: types.CodeActionParams) -> bool:
    """Editors ask at every move of the cursor, and fixes take time to judge."""
    return bool(_wanting_quick_fixes(checked, request)) or _wants_all_fixed(request)


def code_actions(checked: Checked, request: types.CodeActionParams) -> list[types.CodeAction]:
    findings = _wanting_quick_fixes(checked, request)
    actions = [action for finding in findings for action in _quick_fixes(checked.buffer, finding)]
    if _wants_all_fixed(request):
        fixes = _applicable(checked.buffer, (found.fix for found in checked.findings if found.fix and found.fix.safe))
        edit = checked.buffer.workspace_edit(edit for fix in dict.fromkeys(fixes) for edit in fix.edits)
        actions += [types.CodeAction("Apply torchmemlint's safe fixes", FIX_ALL, edit=edit)] if fixes else []
    return actions


def _wanting_quick_fixes(checked: Checked, request: types.CodeActionParams) -> list[Finding]:
    """Those on the lines of the range."""
    lines = types.Range(types.Position(request.range.start.line, 0), types.Position(request.range.end.line, 2**31 - 1))
    is_wanted = _is_among(QUICK_FIX, request.context.only or [QUICK_FIX])
    return findings_at(checked, request.text_document.uri, lines) if is_wanted else []


def _wants_all_fixed(request: types.CodeActionParams) -> bool:
    """Only if it says so, as an editor does on saving."""
    return _is_among(FIX_ALL, request.context.only or [])


def _quick_fixes(buffer: Buffer, finding: Finding) -> Iterator[types.CodeAction]:
    about = [diagnostic(buffer, finding)]
    for fix in _applicable(buffer, [finding.fix] if finding.fix else []):
        title = f"{finding.code}{'' if fix.safe else ' (unsafe)'}: {fix.description}"
        yield types.CodeAction(title, QUICK_FIX, about, is_preferred=fix.safe, edit=buffer.workspace_edit(fix.edits))
    if finding.code != UNUSED_SUPPRESSION:
        edit = buffer.workspace_edit([suppressing_edit(Document(buffer.path, buffer.data), finding)])
        yield types.CodeAction(f"Suppress {finding.code} on this line", QUICK_FIX, about, edit=edit)


def _applicable(buffer: Buffer, fixes: Iterable[Fix]) -> list[Fix]:
    """The ones that `--fix` would apply in one round: they do not overlap, and the result parses."""
    try:
        return apply_fixes(buffer.path, buffer.data, fixes)[1]
    except FixError:
        return []


def _is_among(kind: str, wanted: Iterable[str]) -> bool:
    """Kinds form a hierarchy: `source` includes `source.fixAll`."""
    return any(kind == each or kind.startswith(each + ".") for each in wanted)
