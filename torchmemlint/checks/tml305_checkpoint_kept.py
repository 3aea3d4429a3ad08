"""TML305: a loaded checkpoint lands on the device, or stays bound through training."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.checks.candidates import (
    Candidate,
    Dismissed,
    Verdict,
    finding,
    frames_of,
    is_here,
    step,
    tests_around,
    where,
)
from torchmemlint.checks.scale import (
    SPREADS_OVER_DEVICES,
    file_calls,
    first_move,
    has_few_weights,
    is_an_application,
    is_one_layer,
    looks_large,
    looks_small,
    program_looks_large,
    runs_nothing_large,
)
from torchmemlint.checks.wishes import wish
from torchmemlint.flow.semantics.reach import Reach
from torchmemlint.flow.state.events import (
    Load,
    OutsideCall,
)
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.places import Place
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import (
    NONE,
    Arguments,
    Box,
    Const,
    Data,
    Device,
    Instance,
    Plain,
    Role,
    Value,
    contents,
    is_none,
    lineage_of,
    options_of,
)
from torchmemlint.index.project import READS_A_COMMAND_LINE, Site
from torchmemlint.model.findings import Finding
from torchmemlint.syntax import ir
from torchmemlint.syntax.outline import last_name

_LOAD_ON_HOST = 'Load it with `map_location="cpu"`'
_BRIEF = "one process holds it for a moment, and nothing shows that the model is large"
_KEYS_OF_WEIGHTS = frozenset({"model", "module", "net", "network", "generator", "ema", "model_state", "model_ema"})
_KEYS_BESIDE_WEIGHTS = frozenset({"epoch", "global_step", "hyper_parameters", "optimizer"})
_FILLING = frozenset({"load_state_dict", "state_dict", "named_parameters", "named_modules"})


def check(run: Run) -> Iterator[Verdict]:
    reported: set[object] = set()
    for load in run.events.loads:
        place = load.place
        if not is_here(run, place) or not isinstance(place.node, ir.Call):
            continue
        is_restored = load.restored or _is_restored_out_of_sight(load)
        for verdict in _restored(run, load) if is_restored else _unrestored(run, load):
            if isinstance(verdict, Dismissed) or load.bound_as is None:
                yield verdict
            elif (said := (place.function, load.bound_as, verdict.finding.level)) in reported:
                reason = f"an earlier load into `{load.bound_as}` is reported, and one `del` does for both"
                yield Dismissed("TML305", place, reason)
            else:
                reported.add(said)
                yield verdict
    for call in _restorings(run):
        if is_here(run, call.place) and _is_moved_for_the_call(call):
            message = "The weights are copied to the device, next to the model that they restore."
            advice = "Pass them as they are; `load_state_dict` copies to the device itself."
            yield Candidate(call.place.node, _passing_copy(call.place, message, advice))


def _restorings(run: Run) -> Iterator[OutsideCall]:
    return (call for call in run.events.outside_calls if call.name == "load_state_dict")


def _restored(run: Run, load: Load) -> Iterator[Verdict]:
    place = load.place
    if load.training is None:
        _note_attribute(run, load)
    if looks_small(run):
        yield Dismissed("TML305", place, "a model for so small a data set has a small checkpoint")
    elif load.training is not None:
        reason = _excuse(run, load)
        yield Dismissed("TML305", place, reason) if reason else _still_bound(run, load, load.training)
    elif load.checkpoint.device is not Device.HOST:
        reason = _why_a_passing_copy_is_harmless(run, load)
        yield Dismissed("TML305", place, reason) if reason else _on_the_device(run, load)
        if load.checkpoint in options_of(run.events.result):
            yield Dismissed("TML305", place, "no caller is seen to keep it through training", ask_callers=True)


def _unrestored(run: Run, load: Load) -> Iterator[Verdict]:
    """It may be a data set. Weights that are converted, averaged or copied by hand need no device at all."""
    checkpoint = load.checkpoint
    if checkpoint.device is not Device.HOST and _holds_weights(run, load) and not looks_small(run):
        is_slight = is_an_application(run) and not (looks_large(run) or _may_run_on_several_ranks(run))
        yield Dismissed("TML305", load.place, _BRIEF) if is_slight else _on_the_device(run, load)
    elif checkpoint.device is not Device.HOST and checkpoint in options_of(run.events.result):
        yield Dismissed("TML305", load.place, "no model is seen to be restored from it", ask_callers=True)


def _holds_weights(run: Run, load: Load) -> bool:
    """By the keys that are read from it, or because its function goes on to fill a model."""
    place = load.place
    if any(load.checkpoint in model.lineage() for _, model in run.events.evaluations):
        return False  # A whole model was saved, and is used where it lands.
    keys = [key[1] for key in load.checkpoint.fields if isinstance(key, tuple) and isinstance(key[1], str)]
    if _is_gathered_with_others_of_its_keys(run, load):
        return True
    if any(key in _KEYS_OF_WEIGHTS or key in _KEYS_BESIDE_WEIGHTS or "state_dict" in key for key in keys):
        return True
    asked = (call for call in run.events.outside_calls if call.receiver is load.checkpoint)
    calls = map(last_name, place.module.outline.usage_of(place.function).calls)
    return any(call.name in ("items", "keys") for call in asked) and not _FILLING.isdisjoint(calls)


def _is_gathered_with_others_of_its_keys(run: Run, load: Load) -> bool:
    """A loop lists one file after another, and the function goes through their keys, as one that averages does."""
    is_listed = any(store.loops and any(it.data is load.checkpoint for it in store.kept) for store in run.events.stores)
    calls = load.place.module.outline.usage_of(load.place.function).calls
    return is_listed and any(path.endswith("[].keys") for path in calls)


def _is_restored_out_of_sight(load: Load) -> bool:
    """It is handed to an inner function that calls `load_state_dict`, and that was not followed."""
    function, statement = load.place.function, load.place.statement
    inner = list(function.with_inner())[1:] if function else []
    restoring = [ir.Name(0, 0, it.name) for it in inner if "load_state_dict" in map(last_name, it.usage.calls)]
    if not restoring or not isinstance(statement, ir.Assign):
        return False
    calls = (node for node in ir.walk(load.place.module.body(function)) if isinstance(node, ir.Call))
    return any(
        ir.contains(call, statement.targets[0]) and any(ir.contains(call, name) for name in restoring) for call in calls
    )


def _why_a_passing_copy_is_harmless(run: Run, load: Load) -> str | None:
    passed_through = (each for each in frames_of(load.place) if not isinstance(each.statement, ir.Return))
    taker = next(passed_through, load.place)
    is_held = isinstance(taker.statement, ir.Assign) and taker.statement.value is taker.node
    is_numbered = str(getattr(load.location, "value", "")).startswith("cuda:")
    if (load.checkpoint.device is Device.UNKNOWN or is_numbered) and _may_run_on_several_ranks(run):
        return None  # Each of them would put it on the same device.
    if not is_held and load.checkpoint.device is Device.UNKNOWN and not load.checkpoint.fields:
        return "one process loads bare weights, and drops them at once"
    if not is_held and _is_moved_afterwards(run, load):
        return "it is gone before the model goes to the device"
    if is_an_application(run) and not (looks_large(run) or program_looks_large(run)):
        return _BRIEF
    is_outdone = load.checkpoint.device is Device.ACCELERATOR and _resumes_training(run, load)
    return "it is gone before the training that it resumes, which needs far more" if is_outdone else None


def _may_run_on_several_ranks(run: Run) -> bool:
    # A script would have started the ranks itself.
    is_script = run.start.root is None or file_calls(run, READS_A_COMMAND_LINE)
    return file_calls(run, (*SPREADS_OVER_DEVICES, "barrier")) or (
        not is_script and run.index.is_called_anywhere(SPREADS_OVER_DEVICES)
    )


def _is_moved_afterwards(run: Run, load: Load) -> bool:
    """`net.load_state_dict(torch.load(path))`, and only then `net.cuda()`."""
    restoring = (call for call in run.events.outside_calls if call.place.statement is load.place.statement)
    move = first_move(run, [call.receiver for call in restoring])
    return move is not None and move.time > load.place.time


def _resumes_training(run: Run, load: Load) -> bool:
    """An optimizer's state is restored from it too."""
    restoring = (call for call in _restorings(run) if not _is_optional(call))
    return any(
        any(load.checkpoint in lineage_of(each) for each in options_of(state)) and _is_for_an_optimizer(call, state)
        for call in restoring
        for state in call.arguments.positional[:1]
    )


def _is_optional(call: OutsideCall) -> bool:
    """It is under `if optimizer is not None:`, so the same load may serve inference."""
    receiver = call.arguments.receiver
    return receiver is not None and any(ir.contains(test, receiver) for test in tests_around(call.place))


def _is_for_an_optimizer(call: OutsideCall, state: Value) -> bool:
    entry = call.arguments.source_of(state)
    keys = (node.value for node in ir.walk([entry]) if isinstance(node, ir.Literal))
    return getattr(call.receiver, "role", None) is Role.OPTIMIZER or any(str(key).startswith("optim") for key in keys)


def _is_bare(load: Load) -> bool:
    """The weights alone, without an optimizer's state or anything else beside them."""
    return len(load.restored) == 1 and not load.checkpoint.fields and ir.called_name(load.place.node) == "load"


def _excuse(run: Run, load: Load) -> str | None:
    place = load.place
    if _comes_after_training(run, load):
        return "training is over by then, and needed far more"
    if _is_restored_again_and_again(run, load):
        return "the model is restored from it again later"
    if _is_emptied(run, load):
        return "what is restored is taken out of it"
    may_be_slight = load.checkpoint.device is Device.HOST and not looks_large(run)
    if may_be_slight and (_is_bare(load) or is_an_application(run)) and not program_looks_large(run):
        return "it is one copy in host memory, and nothing shows that it is large"
    for release in load.checkpoint.releases:
        if release.statement is not place.statement and ir.is_same(release.statement, place.statement):
            return f"it is loaded again at {where(release)}"
        if (
            isinstance(release.node, ir.Name)
            and load.training is not None
            and release.time < load.training.time
            and _is_under_the_same_test(place, release)
        ):
            return f"it is dropped at {where(release)}"
    return "the loop reads it" if _is_read_on_every_step(run, load) else None


def _is_restored_again_and_again(run: Run, load: Load) -> bool:
    return any(
        load.checkpoint in options_of(call.arguments.get(0) or Plain())
        and (
            any(loop.runs_model and not load.place.within(loop) for loop in call.place.loops)
            or (load.training is not None and load.training.time < call.place.time < run.events.finished)
        )
        for call in _restorings(run)
    )


def _is_emptied(run: Run, load: Load) -> bool:
    """Each entry that restores a model is taken out. An optimizer's state is no second copy, taken out or not."""
    until = load.training.time if load.training else 0
    taken = [each for each in load.checkpoint.releases if each.time < until]

    def is_gone(given: Arguments) -> bool:
        entry = given.get(0)
        # What is put back under its key was made after it was taken out.
        later = (each for each in taken if isinstance(entry, Data) and each.time > entry.made.time)
        keys = {key for each in later for key in _keys_in(run, each.node)}
        return not keys.isdisjoint(_keys_in(run, given.source_of(entry))) or _is_set_to_none(entry)

    are_gone = [is_gone(call.arguments) for call in _restorings(run) if call.arguments.get(0) in load.restored]
    return any(ir.called_name(each.node) == "clear" for each in taken) or (bool(are_gone) and all(are_gone))


def _keys_in(run: Run, node: ir.Node | None) -> list[object]:
    """Those that `saved[key]` or `saved.pop(key)` is known to be given."""
    given = [each.value for each in node.arguments] if isinstance(node, ir.Call) else getattr(node, "indices", [])
    return [value.value for key in given[:1] for value in run.events.seen.get(key, ()) if isinstance(value, Const)]


def _is_set_to_none(entry: Value | None) -> bool:
    """`saved["model"] = None`."""
    releases = entry.releases if isinstance(entry, Data) and entry.owner is not None else []
    return any(
        isinstance(each.node, ir.Subscript) and isinstance(getattr(each.statement, "value", None), ir.Literal)
        for each in releases
    )


def _is_read_on_every_step(run: Run, load: Load) -> bool:
    """Directly, or by a helper, as one that pulls the weights back towards those that were loaded."""
    training, source = load.training, load.checkpoint.node
    loop = next((loop for loop in (training.loops if training else ()) if loop.start), None)
    if loop is None or loop.start is None:
        return False
    names = (node for node in ir.walk(getattr(loop.start.statement, "body", [])) if isinstance(node, ir.Name))
    values = (run.events.last_value(node) or Plain() for node in names if node.id == load.bound_as)
    is_named = any(load.checkpoint in options_of(value) for value in values)
    entries = (node for node in run.heap.nodes if node.link is Link.PART and source in node.parents)
    return is_named or (not load.place.within(loop) and any(entry.place.within(loop) for entry in entries))


def _comes_after_training(run: Run, load: Load) -> bool:
    """The best weights are loaded for a last test."""
    place = load.place
    is_for_a_trainer = load.training is not None and ir.called_name(load.training.node) in ("fit", "train")
    if is_for_a_trainer or any(loop.trains for loop in place.loops):
        return False
    are_earlier = [each.place.time < place.time for each in run.events.backwards if each.place.iterations]
    are_earlier = are_earlier or [call.end <= place.node.start for call in _calls_that_train(run, place)]
    return bool(are_earlier) and all(are_earlier)


def _calls_that_train(run: Run, place: Place) -> Iterator[ir.Call]:
    """Those of a scope that the index shows to lead to a backward pass, which the run may not have followed."""
    reach, site = Reach(run.index), Site(place.module, place.function)
    for node in ir.walk(place.module.body(place.function)):
        if (
            isinstance(node, ir.Call)
            and (callee := reach.callee(site, ir.path_of(node.func)))
            and reach.trains(*callee)
        ):
            yield node


def _is_under_the_same_test(load: Place, release: Place) -> bool:
    """As where `if resume:` loads it and a later `if resume:` deletes it."""
    tests = tests_around(load)
    return (
        bool(tests)
        and release.function is load.function
        and all(any(ir.is_same(test, other) for other in tests) for test in tests_around(release))
    )


def _note_attribute(run: Run, load: Load) -> None:
    """An attribute that nothing assigns again or deletes holds it for as long as its object lives."""
    for write in run.events.attribute_writes:
        owner, name = write.holder, write.target.name
        is_lasting = (
            isinstance(owner, Instance)
            and owner.is_foreign
            and len(owner.cls.writers(name)) == 1
            and not owner.cls.clearers(name)
        )
        if write.value is load.checkpoint and is_lasting:
            load.bound_as, load.training = write.place.module.source_of(write.target), write.place


def _still_bound(run: Run, load: Load, work: Place) -> Candidate:
    place, on_host = load.place, load.checkpoint.device is Device.HOST
    is_costly = _is_large_on_the_host(run, load, work) if on_host else not _is_likely_small(run)
    home = f" in {load.bound_in.path.name}" if load.bound_in and load.bound_in is not place.module else ""
    found = finding(
        "TML305",
        "warning" if is_costly else "note",
        place.module,
        place.node,
        f"`{load.bound_as}`{home} still holds the loaded checkpoint after the model is restored from it.",
        "A second copy of the weights stays in "
        f"{'host memory' if on_host else 'memory, on the device if it is loaded there,'} for the whole run.",
        f"{'Add' if on_host else _LOAD_ON_HOST + ', and'} `del {load.bound_as}` once it is restored.",
        [step(place, "the checkpoint is loaded here"), step(work, "it is still held here")],
    )
    starts = [loop.start.statement for loop in work.loops if loop.start and loop.start.module is place.module]
    edits = [
        wish("delete_after_use", place.statement, *starts[:1]),
        None if on_host else wish("load_on_host", place.node),
    ]
    return Candidate(place.node, found, edits)


def _is_large_on_the_host(run: Run, load: Load, work: Place) -> bool:
    """The system can take back the pages of a file that is mapped. What a loop loads is mostly adapters."""
    calls = (call for call in run.events.outside_calls if call.result is load.checkpoint)
    is_mapped = any(call.name.startswith("safetensors") or "mmap" in call.arguments.keywords for call in calls)
    filled = (call.receiver for call in _restorings(run) if call.arguments.get(0) in load.restored)
    if is_mapped or load.place.iterations or any(map(is_one_layer, filled)):
        return False
    is_the_job = not work.loops or any(loop.is_long and loop.surely_runs_model for loop in work.loops)
    return is_the_job and program_looks_large(run)


def _is_likely_small(run: Run) -> bool:
    """A whole project shows what it takes up for its models. A script that stands alone may not."""
    is_a_project = is_an_application(run) and any(run.index.imported_modules(run.index.checked))
    return has_few_weights(run) or (is_a_project and runs_nothing_large(run))


def _on_the_device(run: Run, load: Load) -> Candidate:
    is_named = load.location is not None and not is_none(load.location)
    message = (
        "The checkpoint is loaded onto the device, next to the model that it restores."
        if is_named
        else "With no `map_location`, the checkpoint lands on the device that saved it, next to the model."
    )
    found = _passing_copy(load.place, message, f"{_LOAD_ON_HOST}; `load_state_dict` copies to the device itself.")
    is_the_callers = any(each in run.events.parameters.values() for each in options_of(load.location or NONE))
    return Candidate(load.place.node, found, [wish("load_on_host", load.place.node)], is_the_callers)


def _passing_copy(place: Place, message: str, advice: str) -> Finding:
    return finding(
        "TML305",
        "note",
        place.module,
        place.node,
        message,
        "Until it is dropped, the device holds the weights twice.",
        advice,
    )


def _is_moved_for_the_call(call: OutsideCall) -> bool:
    weights = call.arguments.get(0)
    is_built_here = isinstance(weights, Box) and isinstance(call.arguments.source_of(weights), ir.Comprehension)
    return is_built_here and any(
        data.device is Device.ACCELERATOR and data.role is not Role.CHECKPOINT for data in contents(weights or Plain())
    )
