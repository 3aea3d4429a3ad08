"""The edits that this peak calls for, each with an estimate of what it saves."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torchmemlint.edits import freeing, graph_fixes, recomputing
from torchmemlint.edits.candidates import Candidate, Effect, candidate_of, candidates
from torchmemlint.edits.file import File
from torchmemlint.edits.judge import Offer
from torchmemlint.edits.program import Program
from torchmemlint.edits.recomputing import Checkpointing
from torchmemlint.evidence.allocator import EXPANDABLE
from torchmemlint.evidence.modules import Modules
from torchmemlint.model.findings import Edit, Fix
from torchmemlint.model.observed import Module
from torchmemlint.proof.fit.weighing import heaviest, weight
from torchmemlint.proof.trial import Trial

KINDS = ("delete", "no-grad", "free-gradients", "framework", "checkpoint", "offload")
"""The cheapest first."""
_BY_CODE = {"TML104": "no-grad", "TML305": "delete", "TML401": "free-gradients", "TML402": "free-gradients"}
_MAX_WAYS = 3
_MAX_NAMED = 12
_AS_GOOD = 0.85
_SWITCH_ARGUMENTS = {"gradient_checkpointing_enable": 'gradient_checkpointing_kwargs={"use_reentrant": False}'}
_NEEDS_PLAIN_MODULES = {"jit", "onnx", "export", "DataParallel"}


@dataclass(frozen=True)
class Option:
    kind: str
    candidate: Candidate
    saving: int
    phases: tuple[str, ...]
    """Where a peak must lie for it to help."""
    rivals: object = None
    """Options that share this value do the same job, so one of them is enough."""

    @property
    def description(self) -> str:
        return self.candidate.fix.description


_IN_TRAINING = ("forward", "backward")
_ANYWHERE = (*_IN_TRAINING, "optimizer", "evaluation")


def options_for(base: Trial, reference: Trial) -> list[Option]:
    """`base` is a short run, and `reference` one that saw the peak."""
    modules = Modules(heaviest(reference).anatomy)
    found = [
        *_from_findings(base, reference.program),
        *_letting_go(reference, modules),
        *(option for root in modules.roots for option in _Recomputing(reference.program, modules).options(root)),
        *(_on_a_gpu(reference, modules) if reference.on_gpu else ()),
    ]
    distinct: dict[object, Option] = {}
    for option in found:
        key = option.candidate.path, option.candidate.fix.edits
        if option.candidate.objection is None and (key not in distinct or option.saving > distinct[key].saving):
            distinct[key] = option
    return sorted(distinct.values(), key=lambda option: KINDS.index(option.kind))


def against_fragmentation(reference: Trial) -> Option | None:
    """For edits with which the tensors fit, while the allocator's pieces do not."""
    program = reference.program
    file = program.files.get(program.absolute(reference.capture.run.target))
    edit = freeing.set_in_environment(file, *EXPANDABLE.split("=")) if file else None
    if file is None or edit is None:
        return None
    fix = Fix(True, "Let the allocator use expandable segments", (edit,))
    return Option("allocator", Candidate(file.path, fix, Effect.NONE), 0, _ANYWHERE)


def _offered(kind: str, file: File, offer: Offer | None, saving: int, phases: tuple[str, ...]) -> Iterator[Option]:
    if offer is not None:
        candidate = candidate_of(file, offer, Effect.CUTS_GRAPH if kind == "no-grad" else Effect.NONE)
        yield Option(kind, candidate, saving, phases, kind if kind == "free-gradients" else None)


def _from_findings(base: Trial, program: Program) -> Iterator[Option]:
    """Notes too: what is not worth a warning may still be what does not fit."""
    for finding in base.report.findings:
        kind, evidence = _BY_CODE.get(finding.code), finding.evidence
        if kind is not None and evidence is not None and evidence.verdict == "confirmed":
            for candidate in candidates(finding, program)[:1]:
                rivals = kind if kind == "free-gradients" else None
                yield Option(kind, candidate, evidence.bytes_held, _ANYWHERE, rivals)


def _letting_go(reference: Trial, modules: Modules) -> Iterator[Option]:
    program = reference.program
    for bound in modules.anatomy.bound:
        if file := program.files.get(program.absolute(bound.path)):
            offer = freeing.delete_dead(program.judge(file), bound.name, bound.line)
            yield from _offered("delete", file, offer, bound.bytes, _ANYWHERE)
    forwards = [forward for record in reference.records for forward in record.forwards]
    for forward in forwards:
        place = program.statement_at(*forward.stack[0]) if forward.stack else None
        if place is not None and forward.graphs and not forward.backpropagated and not reference.crash:
            offer = graph_fixes.under_no_grad(program.judge(place[0]), place[1])
            # A run that is weighed on the CPU does not say how large the graph was.
            yield from _offered("no-grad", place[0], offer, forward.bytes or _peak_above_state(reference), ("forward",))
    stale = max((forward.gradient_bytes for forward in forwards), default=0)
    for path, line in modules.anatomy.stepped_at if stale else ():
        if place := program.statement_at(path, line):
            offer = freeing.clear_gradients_after(program.judge(place[0]), place[1])
            yield from _offered("free-gradients", place[0], offer, stale, ("forward", "evaluation"))


def _peak_above_state(reference: Trial) -> int:
    return max(weight(reference) - Modules(heaviest(reference).anatomy).state, 0)


def _on_a_gpu(reference: Trial, modules: Modules) -> Iterator[Option]:
    program = reference.program
    for file in program.files.values():
        for call in freeing.training_arguments(file):
            offer = freeing.gather_evaluation_on_the_host(program.judge(file), call)
            yield from _offered("framework", file, offer, _peak_above_state(reference), ("evaluation",))
    for root in modules.roots:
        place = program.statement_at(*root.called_at) if root.called_at else None
        edits = recomputing.offloaded(*place) if place else None
        if place is None or not edits:
            continue
        # Pinned copies are far quicker, but they are contiguous, which can change how a result is rounded.
        for arguments in ("pin_memory=True", ""):
            context = f"save_on_cpu({arguments})"
            spelled = tuple(replace(edit, text=edit.text.replace("save_on_cpu()", context)) for edit in edits)
            fix = Fix(True, f"Keep the saved activations in host memory, with `{context}`", spelled)
            candidate = Candidate(place[0].path, fix, Effect.NONE)
            yield Option("offload", candidate, modules.activations(root), _IN_TRAINING, ("activations", root.number))


class _Recomputing:
    def __init__(self, program: Program, modules: Modules) -> None:
        self._program, self._modules = program, modules

    def options(self, root: Module) -> list[Option]:
        """Among those that save about as much, a library's switch comes first, and then the user's own call."""
        called = [module for module in self._modules.within(root) if module.calls]
        found = [*self._by_call(root, called), *self._by_type(root, called), *self._chains(root, called)]
        found = list({option.candidate.fix.edits: option for option in found}.values())
        best = max((option.saving for option in found), default=0)
        found = [*self._switches(root, best), *(option for option in found if option.saving > 0)]
        return sorted(found, key=lambda option: -min(option.saving, best * _AS_GOOD))[:_MAX_WAYS]

    def _saving(self, blocks: list[Module]) -> int:
        """Each call keeps its input, and one block at a time has its activations back."""
        sizes = [self._modules.activations(block) for block in blocks]
        largest = max(size // block.calls for size, block in zip(sizes, blocks, strict=True))
        return sum(sizes) - largest - sum(block.inputs * block.calls for block in blocks)

    def _builder(self, file: File, blocks: Iterable[Module]) -> Checkpointing:
        return Checkpointing(file, any(inner.has_statistics for b in blocks for inner in self._modules.within(b)))

    def _option(
        self, root: Module, file: File, action: str, edits: list[Edit] | None, saving: int, kind: str = "checkpoint"
    ) -> Iterator[Option]:
        if edits is not None:
            files = self._program.files.values()
            obstacles = sorted(name for other in files for name in _NEEDS_PLAIN_MODULES & other.identifiers)
            doubt = f"`{obstacles[0]}` may not work on a checkpointed model" if obstacles else ""
            candidate = Candidate(file.path, Fix(not doubt, action, tuple(edits)), Effect.NONE, doubt)
            yield Option(kind, candidate, saving, _IN_TRAINING, ("activations", root.number))

    def _call_of(self, module: Module) -> tuple[File, ast.Call] | None:
        file = self._program.files.get(self._program.absolute(module.site[0])) if module.site else None
        calls = (node for node in (file.nodes if file else ()) if isinstance(node, ast.Call))
        ends_there = (
            call for call in calls if module.site and (call.end_lineno, call.end_col_offset) == module.site[1:]
        )
        call = next(ends_there, None)
        return (file, call) if file and call else None

    def _variable_of(self, module: Module) -> tuple[File, ast.stmt, str] | None:
        """Where the module can first be reached, and by what expression."""
        handle = module.handle
        file = self._program.files.get(self._program.absolute(handle.path)) if handle else None
        binding = recomputing.binding_of(file, handle.name, handle.line) if file and handle else None
        if file is None or handle is None or binding is None:
            return None
        return file, binding, recomputing.path_to(handle.name, handle.inside.split(".") if handle.inside else [])

    def _switches(self, root: Module, saving: int) -> Iterator[Option]:
        owner = next((module for module in self._modules.within(root) if module.switch), None)
        variable = self._variable_of(owner) if owner and saving > 0 else None
        if owner and owner.switch and variable:
            file, binding, model = variable
            edits = recomputing.inserted_after(
                file, binding, [f"{model}.{owner.switch}({_SWITCH_ARGUMENTS.get(owner.switch, '')})"]
            )
            action = f"Turn on the model's own checkpointing, with `{owner.switch}`"
            yield from self._option(root, file, action, edits, saving, "framework")

    def _by_call(self, root: Module, called: list[Module]) -> Iterator[Option]:
        sites: dict[object, list[Module]] = defaultdict(list)
        for module in called:
            sites[module.site].append(module)
        for blocks in sites.values():
            place = self._call_of(blocks[0]) if self._saving(blocks) > 0 else None
            if place is not None:
                file, call = place
                action = f"Checkpoint {file.quoted(call.func)}, which runs {sum(b.calls for b in blocks)} times"
                edits = self._builder(file, blocks).of_call(call)
                yield from self._option(root, file, action, edits, self._saving(blocks))

    def _by_type(self, root: Module, called: list[Module]) -> Iterator[Option]:
        for blocks in self._groups([module for module in called if module is not root]):
            spelled = self._spelled(blocks)
            if spelled is not None:
                file, binding, expression = spelled
                types = " and ".join(dict.fromkeys(f"`{block.type}`" for block in blocks))
                where = "" if expression.startswith("[") else f" in `{expression}`"
                edits = self._builder(file, blocks).of_blocks(binding, expression)
                action = f"Checkpoint the {len(blocks)} {types} blocks{where}"
                yield from self._option(root, file, action, edits, self._saving(blocks))

    def _groups(self, called: list[Module]) -> list[list[Module]]:
        """Blocks of one class, the parts of one module, and the best of these together, as in an encoder-decoder."""
        groups: dict[object, list[Module]] = defaultdict(list)
        for module in called:
            if self._modules.children(module) and self._modules.activations(module) > module.inputs * module.calls:
                groups[module.type, module.name.count(".") if module.is_list else None].append(module)
                groups[module.parent].append(module)
        distinct = (self._outermost(blocks) for blocks in groups.values())
        found = sorted((blocks for blocks in distinct if self._saving(blocks) > 0), key=self._saving, reverse=True)
        stacks = [blocks for blocks in found if self._modules.all[blocks[0].parent or 0].is_list]
        return [blocks for blocks in (*stacks, self._together(stacks), *found, self._together(found)) if blocks]

    def _together(self, groups: list[list[Module]]) -> list[Module]:
        together: list[Module] = []
        for blocks in groups:
            if len(self._outermost([*together, *blocks])) == len(together) + len(blocks):
                together += blocks
        return sorted(together, key=lambda block: block.number)

    def _outermost(self, blocks: list[Module]) -> list[Module]:
        inner = {below.number for block in blocks for below in self._modules.within(block) if below is not block}
        return list({block.number: block for block in blocks if block.number not in inner}.values())

    def _spelled(self, blocks: list[Module]) -> tuple[File, ast.stmt, str] | None:
        """An expression for the blocks, such as `model.layers[1:7]` or `(*model.layer1, *model.layer2)`."""
        parts, places = [], set()
        for number in dict.fromkeys(block.parent or 0 for block in blocks):
            parent = self._modules.all[number]
            variable, siblings = self._variable_of(parent), self._modules.children(parent)
            if variable is None:
                return None
            places.add(variable[:2])
            at = [index for index, sibling in enumerate(siblings) if sibling in blocks]
            if not parent.is_list:
                parts += [recomputing.path_to(variable[2], siblings[index].name.split(".")[-1:]) for index in at]
            elif len(at) == len(siblings):
                parts.append(f"*{variable[2]}")
            elif len(at) > 1 and at[-1] - at[0] + 1 == len(at):
                parts.append(f"*{variable[2]}[{at[0] or ''}:{at[-1] + 1}]")
            else:
                parts += [f"{variable[2]}[{index}]" for index in at]
        if len(parts) > _MAX_NAMED:
            return None
        is_one_list = len(parts) == 1 and parts[0].startswith("*")
        return (*places.pop(), parts[0][1:] if is_one_list else f"[{', '.join(parts)}]") if len(places) == 1 else None

    def _chains(self, root: Module, called: list[Module]) -> Iterator[Option]:
        """For a flat `nn.Sequential`, whose single layers save little but their inputs."""
        for chain in called:
            segments, saving = self._segments(chain) if chain.is_chain and chain.calls == 1 else (0, 0)
            place = self._call_of(chain) if saving > 0 and not chain.is_outermost else None
            variable = self._variable_of(chain) if saving > 0 else None
            if place is not None:
                file, name = place[0], place[0].quoted(place[1].func)
                edits = self._builder(file, [chain]).of_call(place[1], segments)
            elif variable is not None:
                file, name = variable[0], f"`{variable[2]}`"
                edits = self._builder(file, [chain]).of_chain(variable[1], variable[2], segments)
            else:
                continue
            yield from self._option(root, file, f"Checkpoint {name} in {segments} segments", edits, saving)

    def _segments(self, chain: Module) -> tuple[int, int]:
        """The best number of them, and its saving. A layer that works in place cannot begin one."""
        layers = self._modules.children(chain)
        sizes = [self._modules.activations(layer) for layer in layers]
        best = 0, 0
        for count in range(2, len(layers) // 2 + 1):
            starts = [index * (len(layers) // count) for index in range(count)]
            if not any(layers[start].in_place for start in starts):
                largest = max(sum(sizes[start:end]) for start, end in zip(starts, [*starts[1:], None], strict=True))
                saving = sum(sizes) - largest - sum(layers[start].inputs for start in starts[1:])
                best = max(best, (count, saving), key=lambda choice: choice[1])
        return best
