"""The optimizers and other state of one script: checking that they can be saved, and matching them to a checkpoint."""

import gc
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from common.checkpointing import saved_state
from common.checkpointing.checkpoint_folder import Checkpoint
from common.checkpointing.saved_state import MAIN_OPTIMIZER
from common.distributed.world import World
from common.errors import UserError, list_problems

STATE_FILE = "state.pt"
MOMENTS = ("exp_avg", "exp_avg_sq")  # all that a checkpoint of version 1 holds of the optimizer

Loader = Callable[[dict[str, Tensor]], None]  # fills sharded tensors from a checkpoint, by key


class ScriptState:
    """Every rank must make one and call its methods, in the same order."""

    def __init__(self, given: Mapping[str, Any], model: nn.Module, world: World) -> None:
        given = {**given, **_forgotten_optimizers(given, model)}
        self.world, self.given = world, given
        self.kinds = {name: type(value).__name__ for name, value in given.items()}
        self.parts = {name: saved_state.as_stateful(name, value, model) for name, value in given.items()}
        self.trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        meshes = [parameter.device_mesh for parameter in model.parameters() if isinstance(parameter, DTensor)]
        self.mesh = meshes[0] if meshes else None

        # A mistake shows now, and not at the first save half an hour later.
        if problems := self._problems_in(self._split()[0], world):
            raise UserError(list_problems("a checkpoint could not restore this state:", problems))

    def to_save(self, world: World) -> tuple[dict[str, Tensor], bytes]:
        """The sharded tensors, and the content of STATE_FILE."""
        states, sharded, axes = self._split()
        if problems := self._problems_in(states, world):  # the weights are still worth saving
            world.print(list_problems("warning: this checkpoint will not resume exactly:", problems))
            states = {name: state for name, state in states.items() if saved_state.can_be_read_back(state)}
        kinds = {name: self.kinds[name] for name in states}
        return sharded, saved_state.to_bytes({"kinds": kinds, "states": states, "axes": axes})

    def restore(self, checkpoint: Checkpoint, load: Loader, is_branch: bool) -> None:
        """A branch may drop or replace what the checkpoint holds. A run that resumes may only add to it."""
        is_first_format = checkpoint.state["format_version"] == 1
        saved = self._from_first_format(checkpoint) if is_first_format else _read_state_file(checkpoint)
        lost = [f"{name} ({kind})" for name, kind in saved["kinds"].items() if self.kinds.get(name) != kind]
        if lost and not is_branch:
            raise UserError(
                f"{checkpoint.path} holds the state of {', '.join(lost)}, which this script has dropped or replaced. "
                "Undo that, or branch into a new --save with --resume-from."
            )
        states = {
            name: state for name, state in saved["states"].items() if self.kinds.get(name) == saved["kinds"][name]
        }
        for name in self.parts:
            if name not in states:
                self.world.print(
                    f"warning: the checkpoint has no state of {name} ({self.kinds[name]}). It starts anew."
                )
            elif isinstance(self.given[name], torch.optim.Optimizer):
                self.given[name].state.clear()  # or a --dry-run, which reloads, would hold it twice
        on_host = all(parameter.is_cpu for parameter in self.trained.values())
        states, sharded = saved_state.make_room_for_sharded(states, saved["axes"], self.mesh, on_host)
        load(sharded)
        for name, state in states.items():
            self.parts[name].load_state_dict(state)

    def _split(self) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, int | None]]:
        return saved_state.split_off_sharded({name: part.state_dict() for name, part in self.parts.items()})

    def _problems_in(self, states: Mapping[str, Any], world: World) -> list[str]:
        problems = []
        for name, state in states.items():
            is_readable = saved_state.can_be_read_back(state)
            on_each_rank = world.every_rank.gather(saved_state.fingerprint(state) if is_readable else None)
            if None in on_each_rank:
                problems.append(f"{name} may hold only tensors, numbers, strings, and dicts, lists or tuples of them.")
            elif len(set(on_each_rank)) > 1:
                problems.append(
                    f"{name} differs between ranks. Keep a parameter's copy sharded, as p.detach().clone() is, "
                    "and sum a rank's own counts with world.sum."
                )
        return problems

    def _from_first_format(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Version 1 has Adam's moments, whatever the optimizer was. Here it gets the form of a STATE_FILE."""
        if "betas" not in getattr(self.given[MAIN_OPTIMIZER], "defaults", {}):
            return {"kinds": {}, "states": {}, "axes": {}}
        by_parameter = {}
        axes: dict[str, int] = {}
        for name, about in checkpoint.state["trained"].items():
            if name in self.parts[MAIN_OPTIMIZER].parameters:
                moments = {moment: torch.empty(about["shape"], device="meta") for moment in MOMENTS}
                by_parameter[name] = {"step": torch.tensor(float(about["adam_steps"])), **moments}
                axes |= {f"{moment}/{name}": 0 for moment in MOMENTS}
        state = {"state": by_parameter, "groups": {}, "parameters": {}}
        return {"kinds": {MAIN_OPTIMIZER: self.kinds[MAIN_OPTIMIZER]}, "states": {MAIN_OPTIMIZER: state}, "axes": axes}


def _forgotten_optimizers(given: Mapping[str, Any], model: nn.Module) -> dict[str, torch.optim.Optimizer]:
    """Those that update weights of the model and were not handed over. A resume would lose their state."""
    if not isinstance(given[MAIN_OPTIMIZER], torch.optim.Optimizer):  # a wrapper does not say what it updates
        return {}
    left = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}

    def take_weights_of(optimizer: torch.optim.Optimizer) -> list[str]:
        return [left.pop(weight) for group in optimizer.param_groups for weight in group["params"] if weight in left]

    for value in given.values():
        if isinstance(value, torch.optim.Optimizer):
            take_weights_of(value)
    if not left:
        return {}
    gc.collect()  # one that the script has dropped must not count
    alive = [one for one in gc.get_objects() if issubclass(type(one), torch.optim.Optimizer)]
    found = {f"optimizer of {min(names)}": one for one in alive if (names := take_weights_of(one))}
    return dict(sorted(found.items()))


def _read_state_file(checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        return saved_state.from_bytes((checkpoint.path / STATE_FILE).read_bytes())
    except (OSError, RuntimeError, pickle.PickleError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(
            f"cannot read the checkpoint {checkpoint.path} ({STATE_FILE}: {cause}). Move it away to use the one before."
        ) from None
