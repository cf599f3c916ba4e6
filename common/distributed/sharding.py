"""From a model without storage to one that is sharded and ready for its weights."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from common.distributed.expert_parallel import ExpertWeights
from common.distributed.float8 import pause_float8
from common.distributed.offload import prepare_offload
from common.distributed.replicas import Replicas
from common.distributed.single_process import WorkingWeights
from common.distributed.world import World
from common.errors import UserError
from common.flags import DeviceFlags, common_flag, compute_dtype, flag_name


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Build modules without weights. Buffers stay real: rotary frequencies are in no checkpoint."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:  # the second name of a tied weight
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        yield


def set_storage_dtypes(model: nn.Module, dtype: torch.dtype) -> None:
    """Trained weights are float32, since small updates round away in bf16. The rest are `dtype`."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give the parameters uninitialised storage, keeping the buffers' values and tied weights tied."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    first_names: dict[nn.Parameter, str] = {}
    ties = {name: first_names.setdefault(p, name) for name, p in model.named_parameters(remove_duplicate=False)}
    model.to_empty(device=device)
    for name, first_name in ties.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(first_name))
    for name, value in buffers.items():
        model.get_buffer(name).copy_(value)


def distribute(model: nn.Module, blocks: Iterable[nn.Module], cfg: DeviceFlags, world: World) -> None:
    """`shard` over several ranks. One process alone has nothing to gather, and is faster without FSDP."""
    if world.size > 1 or common_flag(cfg, "offload"):
        shard(model, blocks, cfg, world, sums_in_clipping=True)
        return
    dtype = compute_dtype(cfg.precision, world.device)
    set_storage_dtypes(model, dtype)
    allocate(model, world.device)
    mesh = _device_mesh(world, shard_within_node=False)
    vars(model)["working_weights"] = WorkingWeights(model, mesh, dtype, blocks)


def shard(
    model: nn.Module, blocks: Iterable[nn.Module], cfg: DeviceFlags, world: World, sums_in_clipping: bool = False
) -> None:
    """Shard each block, then the root, and allocate this rank's slices. Gradients are summed over ranks.

    With `sums_in_clipping`, the sum over the nodes of --shard-within-node is left to `clip_gradients`.
    """
    parts, offloads = common_flag(cfg, "expert_parallel"), common_flag(cfg, "offload")
    for name in () if sums_in_clipping else ("expert_parallel", "context_parallel", "float8", "quantize_frozen"):
        if common_flag(cfg, name) != getattr(DeviceFlags, name):
            raise UserError(f"{flag_name(name)} is newer than this script. Copy its original anew.")
    dtype = compute_dtype(cfg.precision, world.device)
    set_storage_dtypes(model, dtype)
    mesh = _device_mesh(world, cfg.shard_within_node)
    if mesh.ndim > 1 and sums_in_clipping:
        vars(model)["replicas"] = Replicas(model, mesh.get_group("replicate"), world.device)
        mesh = mesh["shard"]
    # Inputs are not cast: rotary angles must stay float32.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy}
    if parts > 1:
        vars(model)["expert_weights"] = experts = ExpertWeights(model, mesh, parts, dtype, world)
        options["ignored_params"] = experts.parameters()
    if offloads:
        options["offload_policy"] = prepare_offload(model, world)
    for module in (*blocks, model):
        sharded = fully_shard(module, **options)
        if world.size > 1:
            # The loss is already divided by a global count. gloo needs the second call too.
            sharded.set_gradient_divide_factor(1)
            sharded.set_force_sum_reduction_for_comms(True)
    allocate(model, torch.device("cpu") if offloads else world.device)
    for module in model.modules() if offloads else ():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(world.device))


def _device_mesh(world: World, shard_within_node: bool) -> DeviceMesh:
    if not shard_within_node or world.local_size == world.size:
        return init_device_mesh(world.device.type, (world.size,), mesh_dim_names=("shard",))
    if len(set(world.every_rank.gather(world.local_size))) > 1:
        raise UserError("--shard-within-node needs the same number of processes on every node.")
    ranks = torch.arange(world.size, dtype=torch.int).view(-1, world.local_size)  # (nodes, ranks of a node)
    # init_device_mesh would give these groups the back end's default timeout instead of ours.
    groups = [world.new_group_among(rows.tolist()) for rows in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, world.device.type, ranks, mesh_dim_names=("replicate", "shard"))


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, the root still shows its gathered parameters."""
    for unit in _units(model):
        unit.reshard()


def _units(model: nn.Module) -> list[FSDPModule | WorkingWeights | ExpertWeights]:
    if "working_weights" in vars(model):
        return [vars(model)["working_weights"]]
    experts = [vars(model)["expert_weights"]] if "expert_weights" in vars(model) else []
    return [*(module for module in model.modules() if isinstance(module, FSDPModule)), *experts]


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Whole weights on every rank, in the compute type, until the block is left. Every rank must enter it.

    Inside, a rank may work alone: it may call the model or its blocks without gradients, or enter `gathered` again.
    """
    if vars(model).get("is_gathered"):
        yield
        return
    for unit in _units(model):
        unit.unshard()
    vars(model)["is_gathered"] = True
    pause_float8(model, True)
    try:
        with _hooks_only_with_gradients(model):
            yield
    finally:
        vars(model)["is_gathered"] = False
        pause_float8(model, False)
        reshard(model)


@contextmanager
def _hooks_only_with_gradients(model: nn.Module) -> Iterator[None]:
    """FSDP's hooks free a block's weights after a pass, and the next pass would wait for all ranks to gather them."""

    def if_gradients(hook: Any, *args: Any) -> Any:
        return hook(*args) if torch.is_grad_enabled() else None

    originals = []
    for module in model.modules():
        if isinstance(module, FSDPModule) or "working_weights" in vars(module):
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                originals += [(hooks, key, hook) for key, hook in hooks.items() if _moves_weights(hook)]
    for hooks, key, hook in originals:
        hooks[key] = partial(if_gradients, hook)
    try:
        yield
    finally:
        for hooks, key, hook in originals:
            hooks[key] = hook


def _moves_weights(hook: Any) -> bool:
    """A hook of the user's own must still run."""
    return type(getattr(hook, "__self__", None)).__name__ in ("FSDPState", WorkingWeights.__name__)


def plain_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A block without FSDP's hooks, compilation or recomputation."""
    return type(block).forward(block, *args, **kwargs)


def fill_rows(parameter: Tensor, rows: Tensor) -> None:
    """Set a parameter's first rows from values that every rank has."""
    local, first_row = local_rows(parameter)
    mine = rows[first_row : first_row + len(local)]
    local[: len(mine)].copy_(mine)


def local_slice(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded. For use without gradients."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_rows(parameter: Tensor) -> tuple[Tensor, int]:
    """This rank's slice of a parameter or gradient, and the row of the whole at which it starts."""
    if not isinstance(parameter, DTensor):
        return parameter.detach(), 0
    mesh, rows, first_row = parameter.device_mesh, len(parameter), 0
    for mesh_dim, placement in enumerate(parameter.placements):
        if placement.is_shard(0):
            rows_per_rank = math.ceil(rows / mesh.size(mesh_dim))  # as torch.chunk cuts
            rows_before = rows_per_rank * mesh.get_local_rank(mesh_dim)
            first_row += rows_before
            rows = max(0, min(rows_per_rank, rows - rows_before))
    with torch.no_grad():
        return parameter.to_local().detach(), first_row


def groups_holding_slices(tensor: Tensor) -> tuple[dist.ProcessGroup, ...]:
    """A sum over the whole tensor is the sum over this rank's slice, added up over each of these groups in turn."""
    if not isinstance(tensor, DTensor):
        return ()
    sharded_dims = [mesh_dim for mesh_dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return tuple(tensor.device_mesh.get_group(mesh_dim) for mesh_dim in sharded_dims)
