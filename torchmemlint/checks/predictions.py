"""For TML303: Lightning's `predict` gathers every batch's result for a caller that drops them."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import Candidate, finding
from torchmemlint.flow.semantics.evidence import annotated_types, scope_of
from torchmemlint.flow.semantics.frameworks import LIGHTNING
from torchmemlint.index.project import Index
from torchmemlint.index.symbols import Defined, Outside, Symbol
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition


def dropped_predictions(index: Index) -> Iterator[Candidate]:
    module = index.checked
    for scope, usage in module.outline.scopes():
        paths = (path for path in sorted(usage.commands) if path.endswith(".predict"))
        of_trainers = {path for path in paths if _is_a_trainer(index, scope, path.removesuffix(".predict"))}
        for statement in ir.statements_in(module.body(scope)) if of_trainers else ():
            call = statement.value if isinstance(statement, ir.Evaluate) else None
            if not isinstance(call, ir.Call) or ir.path_of(call.func) not in of_trainers:
                continue
            is_chosen = any(each.star or each.keyword == "return_predictions" for each in call.arguments)
            if not is_chosen and all(each.keyword for each in call.arguments[3:]):
                message = "Lightning keeps what `predict_step` gives for every batch, and this call drops it."
                cost = "Host memory grows with the amount of data rather than with the batch size."
                advice = "Pass `return_predictions=False`."
                yield Candidate(call, finding("TML303", "note", module, call, message, cost, advice))


def _is_a_trainer(index: Index, scope: Definition | None, path: str) -> bool:
    module = index.checked
    home = scope_of(index, module, scope, path)
    scopes = home.children if home is not None and home.is_class else [home]
    made = (value for each in scopes for _, value in module.assigned_to(each, path) if isinstance(value, ir.Call))
    classes = [index.symbols.resolve(module, ir.path_of(call.func), scope) for call in made]
    classes += annotated_types(index, module, scope, path) if scope else []
    return any(_is_lightnings(index, each) for each in classes)


def _is_lightnings(index: Index, cls: Symbol | None) -> bool:
    """Lightning's own class, or one that inherits its `predict`."""
    names: tuple[str, ...] = (cls.name,) if isinstance(cls, Outside) else ()
    if isinstance(cls, Defined) and cls.definition.is_class and not index.class_info(*cls).method("predict"):
        names = index.class_info(*cls).outside_bases
    return any(name.partition(".")[0] in LIGHTNING and name.endswith(".Trainer") for name in names)
