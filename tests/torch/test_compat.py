"""One test for each private part of PyTorch that gradstore relies on. If one fails, update torch/compat.py."""

import ast
import inspect
import re
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import Partial, Replicate, Shard, placement_types
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.testing._internal.two_tensor import TwoTensor

import gradstore
from gradstore.torch import compat
from gradstore.torch.objects import TorchObjects

# The manual of torch.sparse prescribes the first two for uncoalesced tensors. The third is a named tuple's method.
DOCUMENTED = {"_indices", "_values", "_replace"}


def private_names(source):
    """The underscore names that a file reads from other objects, imports or spells in a string, and does not define."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    names = []
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            names.append(node.attr)
        elif isinstance(node, ast.ImportFrom):
            names += [*node.module.split("."), *(each.name for each in node.names)]
        elif isinstance(node, ast.Import):
            names += [part for each in node.names for part in each.name.split(".")]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            names += node.value.split(".")
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)} - own - DOCUMENTED


def test_no_other_file_uses_a_private_name_of_pytorch():
    package = Path(gradstore.__file__).parent
    sources = {str(path.relative_to(package)): path.read_text() for path in package.rglob("*.py")}
    found = {
        name: private
        for name, source in sources.items()
        if name.startswith(("torch/", "files/")) or re.search(r"^\s*(import|from) torch\b", source, re.MULTILINE)
        if (private := private_names(source))
    }
    assert {"_buffers", "_orig_mod", "_get_default_store"} <= found.pop("torch/compat.py")
    assert "_rebuild_tensor_v2" in found.pop("files/compat.py")
    assert found == {}


@pytest.fixture
def optimizer():
    return optim.SGD(nn.Linear(2, 2).parameters(), momentum=0.9)


def stacks_of_step_hooks(optimizer):
    stacks = []

    @torch.compiler.disable
    def hook(*_):
        stacks.append([frame for frame, _ in traceback.walk_stack(inspect.currentframe().f_back)])

    optimizer.register_step_pre_hook(hook)
    optimizer.register_step_post_hook(hook)
    return stacks


def test_pytorch_still_calls_step_hooks_in_the_order_of_two_dicts(optimizer):
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("their post"))
    with compat.innermost_step_hooks(optimizer, lambda *_: calls.append("pre"), lambda *_: calls.append("post")):
        optimizer.register_step_pre_hook(lambda *_: calls.append("their pre"))
        optimizer.step()
    assert calls == ["their pre", "pre", "post", "their post"]


def test_pytorch_still_keeps_an_optimizers_hooks_and_patched_step_in_its_attributes(optimizer):
    optim.lr_scheduler.StepLR(optimizer, 1)
    stacks = stacks_of_step_hooks(optimizer)
    TorchObjects().copy(optimizer, {}).step()
    assert not stacks
    optimizer.step()
    assert len(stacks) == 2


def test_pytorch_still_names_the_step_that_initializes_a_checkpoints_state():
    model = nn.Linear(2, 2)
    stacks = stacks_of_step_hooks(optimizer := optim.Adam(model.parameters()))
    get_optimizer_state_dict(model, optimizer)
    optimizer.step()
    assert list(map(compat.is_checkpoint_init_step, stacks)) == [True, True, False, False]


def test_pytorch_still_runs_both_hooks_of_a_step_from_one_frame(optimizer):
    stacks = stacks_of_step_hooks(optimizer)
    optimizer.step()
    optimizer.step()
    before, after, next_before, _ = map(compat.step_frame, stacks)
    assert before is after is not next_before


def test_pytorch_still_leaves_its_frame_on_the_stack_of_a_compiled_call(optimizer):
    stacks = stacks_of_step_hooks(optimizer)
    optimizer.step()
    torch.compile(optimizer.step, backend="eager")()
    assert list(map(compat.is_compiled_call, stacks)) == [False, False, True, True]


def test_pytorch_still_marks_a_step_that_has_hooks(optimizer):
    assert (compat.has_step_hooks(optimizer), compat.has_step_hooks(object.__new__(optim.SGD))) == (True, False)


def test_pytorch_still_keeps_global_step_hooks_in_two_variables(optimizer):
    calls = []
    with register_optimizer_step_pre_hook(lambda *_: calls.append("pre")):
        with register_optimizer_step_post_hook(lambda *_: calls.append("post")), compat.without_global_step_hooks():
            optimizer.step()
        optimizer.step()
    assert calls == ["pre"]


def test_pytorch_still_makes_a_subclass_without_its_constructor():
    wrapper = compat.blank_subclass(TwoTensor, torch.float16, (2, 3), (1, 2), torch.device("cpu"), None)
    assert (type(wrapper), wrapper.dtype, wrapper.stride()) == (TwoTensor, torch.float16, (1, 2))
    assert (compat.own_data(wrapper), compat.own_data(nn.Parameter(torch.ones(1))).tolist()) == (None, [1])


def test_pytorch_still_tells_the_compilers_stance_and_can_keep_a_function_from_it():
    with torch.compiler.set_stance("force_eager"):
        assert compat.compiler_stance() == "force_eager"
    asking = compat.never_compiled(lambda: torch.compiler.is_compiling())
    assert not torch.compile(lambda: asking(), backend="eager")()


def test_pytorch_still_lists_buffers_that_are_none():
    layer = nn.BatchNorm1d(2, track_running_stats=False)
    assert compat.buffer_slots(nn.Sequential(layer))["0.running_mean"] == (layer, "running_mean")


def test_pytorch_still_wraps_modules_under_the_same_names():
    layer = nn.Linear(2, 2, bias=False)
    assert compat.uncompiled(torch.compile(layer, backend="eager")) is compat.uncompiled(layer) is layer
    model = nn.Sequential(torch.compile(checkpoint_wrapper(layer), backend="eager"))
    assert [compat.without_wrapper_prefixes(name) for name, _ in model.named_parameters()] == ["0.weight"]


def test_pytorch_still_builds_a_state_dict_from_the_same_attributes():
    class Stateful(nn.BatchNorm1d):
        def get_extra_state(self):
            return None

    model = nn.Sequential(shared := nn.Linear(2, 2, bias=False), Stateful(2), shared)
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    ours, theirs = compat.state_dict_without_hooks(model), model.state_dict(keep_vars=True).items()
    assert [(name, id(each)) for name, each in ours] == [(name, id(each)) for name, each in theirs]


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=(store := dist.FileStore(str(tmp_path / "ranks"), 1)), rank=0, world_size=1)
    yield store
    dist.destroy_process_group()


def test_pytorch_still_has_a_default_rendezvous_store(process_group):
    assert [compat.rendezvous_store().compare_set("key", "", value) for value in ("a", "b")] == [b"a", b"a"]


def test_pytorch_still_dispatches_its_collectives(process_group):
    with pytest.raises(KeyError, match="allreduce"), compat.refusing_collectives(KeyError):
        dist.all_reduce(torch.ones(2) + 1)


def test_pytorch_still_gives_only_a_finished_ddp_a_reducer(process_group):
    ddp = nn.parallel.DistributedDataParallel
    candidates = ddp(nn.Linear(2, 2)), object.__new__(ddp), nn.Linear(2, 2)
    assert list(map(compat.is_initialized_ddp, candidates)) == [True, False, False]


def test_pytorch_still_has_a_strided_shard_with_a_split_factor():
    placements = Shard(0), placement_types._StridedShard(0, split_factor=3), Replicate(), Partial()
    assert list(map(compat.shard_stripes, placements)) == [1, 3, None, None]


def test_a_dispatch_hook_goes_below_other_modes_and_leaves_code_compiled():
    seen, entries, graphs = [], [], []
    hook = compat.DispatchHook(lambda operator, args, kwargs: seen.append(str(operator)) or operator(*args, **kwargs))
    compiled, x = (
        torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph),
        torch.ones(2),
    )
    with compat.refusing_collectives(ValueError) as other:
        hook.insert()
        assert compat._modes() == [hook, other]
    with compat.watching_compiled_calls(lambda: entries.append(None)):
        compiled(x.cos())
    with torch.inference_mode():
        hook.remove()
    assert compat._modes() == [hook]
    hook.remove()
    assert (seen, len(entries), len(graphs)) == (["aten.cos.default", "aten.sin.default"], 1, 1)


def test_a_schema_tells_what_an_operator_writes():
    assert compat.operator_schema(torch.ops.aten.add_.Tensor) == ({"self": True, "other": False, "alpha": False}, False)
    assert compat.operator_schema(torch.ops.aten.sort.default)[1]
    assert all(hasattr(torch.ops.aten, name) for name in compat.UNDECLARED_VIEWS)
    assert compat.enum_arguments(torch.ops.aten.sum.default) == {"dtype": torch.dtype}
    assert compat.is_zero_tensor(torch._efficientzerotensor(2))
    assert compat.negated_view(torch.ones(1)).tolist() == [-1]


def test_no_dispatch_mode_sees_the_operators_that_are_hidden():
    seen = []
    hook = compat.DispatchHook(lambda operator, args, kwargs: seen.append(str(operator)) or operator(*args, **kwargs))
    with hook:
        with compat.without_dispatch_modes():
            x = torch.ones(2).cos()
        x.sin()
    assert seen == ["aten.sin.default"]
