"""For TML303: Hugging Face's Trainer gathers a language model's logits over a whole evaluation."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import Candidate, finding
from torchmemlint.checks.loading import before_housekeeping
from torchmemlint.index.project import Index
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import Definition, last_name

_TRAINERS = ("transformers.Trainer", "transformers.trainer.Trainer", "trl.SFTTrainer")
_WITH_A_VOCABULARY = ("ForCausalLM", "ForMaskedLM", "ForSeq2SeqLM", "LMHeadModel", "ForConditionalGeneration")
_WRAPPERS = ("get_peft_model", "prepare_model_for_kbit_training", "compile")
_WAYS_OUT = (
    "batch_eval_metrics",
    "prediction_loss_only",
    ".preprocess_logits_for_metrics",
    "ignore_keys",
    ".lm_head =",
)


def gathered_logits(index: Index) -> Iterator[Candidate]:
    module = index.checked
    for scope, usage in module.outline.scopes():
        paths = (path for path in usage.calls if path.endswith("Trainer"))
        trainers = {path for path in paths if index.symbols.outside_name(module, path, scope) in _TRAINERS}
        if not trainers or any(word in module.text for word in _WAYS_OUT):
            continue
        for call in (node for node in ir.walk(module.body(scope)) if isinstance(node, ir.Call)):
            if ir.path_of(call.func) in trainers and _gathers_logits(index, scope, call):
                yield _report(index, call)


def _gathers_logits(index: Index, scope: Definition | None, call: ir.Call) -> bool:
    given = {each.keyword: each.value for each in reversed(call.arguments)}
    metrics, model = given.get("compute_metrics"), given.get("model") or given.get(None)
    if model is None or metrics is None or isinstance(metrics, ir.Literal) or any(it.star for it in call.arguments):
        return False
    if any(isinstance(each, ir.Literal) for _, each in index.checked.assigned_to(scope, ir.path_of(metrics))):
        return False
    if "eval_dataset" not in given and not any(word in index.checked.text for word in (".evaluate(", ".predict(")):
        return False
    is_reduced = not isinstance(given.get("preprocess_logits_for_metrics"), ir.Literal | None)
    makers = list(_makers_of(index, scope, model, set()))
    return not is_reduced and bool(makers) and all(each.endswith(_WITH_A_VOCABULARY) for each in makers)


def _makers_of(index: Index, scope: Definition | None, value: ir.Expr, seen: set[str]) -> Iterator[str]:
    """The library's classes that a model may be of, with "" for anything else."""
    module, value = index.checked, before_housekeeping(value)
    if isinstance(value, ir.Call) and ir.called_name(value) in _WRAPPERS and value.arguments:
        yield from _makers_of(index, scope, value.arguments[0].value, seen)
    elif isinstance(value, ir.Call):
        name = index.symbols.outside_name(module, ir.path_of(value.func), scope)
        cls = name.rpartition(".")[0] if last_name(name).startswith("from_") else name
        yield cls if cls.startswith("transformers.") else ""
    elif (path := ir.path_of(value)) not in seen:
        seen.add(path)
        sources = module.assigned_to(scope, path)
        if not sources or (scope is not None and path in scope.parameters):
            yield ""
        for _, source in sources:
            yield from _makers_of(index, scope, source, seen)


def _report(index: Index, call: ir.Call) -> Candidate:
    is_on_the_host = "eval_accumulation_steps" in index.checked.text
    metrics = next(each for each in call.arguments if each.keyword == "compute_metrics")
    found = finding(
        "TML303",
        "note" if is_on_the_host else "warning",
        index.checked,
        metrics,
        "For `compute_metrics`, the Trainer keeps a score for every word of the vocabulary at every token.",
        f"{'Host memory' if is_on_the_host else 'Memory'} grows with the evaluation set, not with the batch size.",
        "Pass `preprocess_logits_for_metrics`, to reduce each batch's logits to what the metric needs.",
    )
    return Candidate(call, found)
