"""What a function of the project may have done when its call was not followed, as far as the index can tell."""

from __future__ import annotations

from functools import lru_cache

from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import Arguments, Box, Func, Holder, Instance, contents, options_of
from torchmemlint.syntax.outline import Definition, last_name


def assume_its_effects(run: Run, function: Func, arguments: Arguments) -> None:
    """Only those that would make a finding false."""
    definition, receiver = function.source, function.receiver
    if not isinstance(definition, Definition):
        return
    if type(receiver) is Instance:
        _empty_its_containers(run, receiver, definition, arguments)
        if run.events.hooks:
            _let_handles_escape(receiver)
    if _may_freeze(definition):
        for value in arguments.values:
            for model in (*options_of(value), *contents(value)):
                if isinstance(model, Holder) and model.is_module:
                    model.frozen = True


@lru_cache(maxsize=4096)
def _may_freeze(function: Definition) -> bool:
    """It sets the flag on a model's parameters, and is no training function that picks which ones to train."""
    names = set(map(last_name, (*function.usage.writes, *function.usage.calls)))
    sets_flag = not names.isdisjoint(("requires_grad", "requires_grad_"))
    return sets_flag and "parameters" in names and names.isdisjoint(("backward", "step", "train"))


def _empty_its_containers(run: Run, instance: Instance, method: Definition, arguments: Arguments) -> None:
    for attribute, value in instance.fields.items():
        if type(value) is not Box or not (found := instance.cls.clearers(str(attribute))):
            continue
        clearers = (each.definition.name for each in found)
        if any(name == method.name or f"{method.receiver}.{name}" in method.usage.calls for name in clearers):
            value.releases.append(run.place(arguments.call))


def _let_handles_escape(instance: Instance) -> None:
    """The method may be the one that removes its object's hooks."""
    if any(last_name(path) == "remove" for path in instance.cls.calls):
        for value in instance.fields.values():
            for data in contents(value):
                if data.hook is not None:
                    data.hook.handle_escapes = True
