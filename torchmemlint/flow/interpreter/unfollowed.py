"""What a function of the project may have done when its call was not followed, as far as the index can tell."""

from __future__ import annotations

from functools import lru_cache

from torchmemlint.flow.semantics.reach import Reach, only_moves
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Arguments, Box, Device, Func, Holder, Instance, Value, contents, options_of
from torchmemlint.index.classes import own_path
from torchmemlint.model.options import UnanalysableSource
from torchmemlint.syntax import ir
from torchmemlint.syntax.module import Module
from torchmemlint.syntax.outline import Definition, last_name


def assume_its_effects(run: Run, function: Func, arguments: Arguments) -> None:
    """Only those that would make a finding false."""
    definition, receiver = function.source, function.receiver
    if not isinstance(definition, Definition):
        return
    if isinstance(receiver, Instance):
        _empty_its_containers(run, receiver, definition, arguments)
        if run.events.hooks:
            _let_handles_escape(receiver)
    if _may_freeze(definition):
        for value in arguments.values:
            for model in (*options_of(value), *contents(value)):
                if isinstance(model, Holder) and model.is_module:
                    model.frozen = True


def assume_a_move(reach: Reach, function: Func, arguments: Arguments, result: Value) -> None:
    """`batch = to_device(batch)`, whose helper takes any nest of containers apart, and so is seldom seen to do it."""
    source, given = function.source, arguments.get(0)
    if not (isinstance(source, Definition) and given is not None and given.varies and only_moves(source)):
        return
    if any(data.forward for data in contents(given)) or reach.runs_model(function.module, source):
        return
    if not _names_a_device(function.module, source):
        return
    for loop in given.varies:
        loop.feeds_model = loop.moves_batches = True
    for data in contents(result):
        if data.device is Device.UNKNOWN and not data.is_module and not data.is_foreign:
            data.device, data.varies = Device.ACCELERATOR, data.varies | given.varies


@lru_cache(maxsize=4096)
def _names_a_device(module: Module, function: Definition) -> bool:
    """Unlike `.to("cpu")`, `.to(torch.float32)` and `.to(dtype=other.dtype)`."""
    try:
        calls = [node for node in ir.walk(module.body(function)) if isinstance(node, ir.Call)]
    except UnanalysableSource:
        return False
    given = (each for call in calls if ir.called_name(call) == "to" for each in call.arguments[:1])
    return "cuda" in map(ir.called_name, calls) or not all(map(_is_a_type_or_the_host, given))


def _is_a_type_or_the_host(argument: ir.Argument) -> bool:
    if isinstance(argument.value, ir.Literal):
        return argument.value.value == "cpu"
    path = ir.dotted(argument.value) or ""
    return argument.keyword == "dtype" or path.startswith("torch.") or path.endswith(".dtype")


@lru_cache(maxsize=4096)
def _may_freeze(function: Definition) -> bool:
    """It sets the flag on a model's parameters, and is no training function that picks which ones to train."""
    names = set(map(last_name, (*function.usage.writes, *function.usage.calls)))
    sets_flag = not names.isdisjoint(("requires_grad", "requires_grad_"))
    return sets_flag and "parameters" in names and names.isdisjoint(("backward", "step", "train"))


def _empty_its_containers(run: Run, instance: Instance, method: Definition, arguments: Arguments) -> None:
    names = {method.name, *(own_path(method, path) for path in method.usage.calls)}
    for attribute, value in instance.fields.items():
        if isinstance(value, Box) and any(it.definition.name in names for it in instance.cls.clearers(str(attribute))):
            value.releases.append(run.place(arguments.call))


def _let_handles_escape(instance: Instance) -> None:
    """The method may be the one that removes its object's hooks."""
    if any(last_name(path) == "remove" for path in instance.cls.calls):
        for value in instance.fields.values():
            for data in contents(value):
                if data.hook is not None:
                    data.hook.handle_escapes = True
