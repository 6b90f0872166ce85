"""Each of torch's private names still means what rowbank takes it to mean."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import DTensor
from torch.fx.experimental.proxy_tensor import make_fx

from rowbank.parameters.tensors import name_of
from rowbank.utils import torch_private as private


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def spy_class(base=torch.Tensor):
    """A subclass that notes the functions that reach it, and the names on the stack then."""

    class Spy(base):
        functions, callers = [], set()

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            cls.functions.append(func)
            frame = sys._getframe(1)
            while frame:
                cls.callers.add(frame.f_code.co_name)
                frame = frame.f_back
            with private.native():
                return func(*args, **kwargs or {})

    return Spy


class Operators(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


def during_backward(action, **options):
    """What `action` returns when a backward pass calls it."""
    results, leaf = [], torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: results.append(action()))
    (leaf * 2).sum().backward(**options)
    return results[0]


def test_not_compiled_keeps_a_function_out_of_the_graph():
    graphs = []

    @private.not_compiled
    def inner(x):
        assert not torch.compiler.is_dynamo_compiling()
        return x.cos()

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    result = torch.compile(lambda x: inner(x.sin()), backend=backend)(torch.ones(1))
    assert result == torch.ones(1).sin().cos()
    assert "sin" in "".join(graphs) and "cos" not in "".join(graphs)


def test_not_compiled_does_not_import_the_compiler():
    code = "import sys, rowbank.utils.torch_private as p; p.not_compiled(len); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "torch._dynamo" not in done.stdout.split()


def test_native_passes_over_a_subclass():
    kind = spy_class()
    tensor = torch.ones(2).as_subclass(kind)
    with private.native():
        assert type(tensor + 1) is torch.Tensor and not kind.functions
    tensor.sin()
    assert kind.functions == [torch.Tensor.sin]


def test_a_dispatch_mode_sees_operators_and_which_of_them_write():
    tensor = torch.ones(2)
    with Operators() as mode:
        tensor.sin()
        with private.without_dispatch_modes():
            tensor.cos()
        tensor.uniform_()
    assert mode.seen == [torch.ops.aten.sin.default, torch.ops.aten.uniform_.default]
    assert list(map(private.is_mutating, mode.seen)) == [False, True]


def test_a_tensor_without_storage_has_any_shape_and_leaves_operators_to_its_class():
    class Huge(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(7)

    huge = private.tensor_without_storage(Huge, (2**50, 4), (1, 2**50), dtype=torch.float16)
    assert (huge.shape, huge.stride(), huge.dtype) == ((2**50, 4), (1, 2**50), torch.float16)
    assert type(huge) is Huge and huge.sum() == 7


def test_swap_contents_moves_a_parameter_off_the_meta_device_and_keeps_its_attributes():
    parameter = nn.Parameter(torch.empty(9, 4, device="meta"))
    parameter.note = "kept"
    private.swap_contents(parameter, nn.Parameter(torch.ones(1)))
    (parameter * 3).sum().backward()
    assert (parameter.tolist(), parameter.grad.tolist(), parameter.note) == ([1], [3], "kept")


@pytest.mark.parametrize("value", [8.0, torch.inf])
def test_a_scaler_unscales_through_check_and_unscale(value):
    kind, parameter = spy_class(), nn.Parameter(torch.zeros(1))
    parameter.grad = torch.tensor([value]).as_subclass(kind)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(torch.ones(()))
    scaler.unscale_(torch.optim.SGD([parameter]))
    assert private.check_and_unscale in kind.functions and parameter.grad.item() == value / 4
    gradient, found_inf = torch.tensor([value]), torch.zeros(())
    private.check_and_unscale([gradient], found_inf, torch.tensor(0.25))
    assert (gradient.item(), found_inf.item()) == (value / 4, value == torch.inf)


def test_each_backward_pass_has_an_id_of_its_own():
    ids = [during_backward(private.backward_pass_id) for _ in range(2)]
    assert private.backward_pass_id() == -1 and len({-1, *ids}) == 3


@pytest.mark.parametrize("retain", [False, True])
def test_backward_keeps_graph(retain):
    assert during_backward(private.backward_keeps_graph, retain_graph=retain) is retain


def test_after_backward_runs_last_and_not_if_the_pass_fails():
    events, leaf = [], torch.ones(1, requires_grad=True)

    def backward():
        out = leaf * 2
        out.register_hook(lambda _: private.after_backward(lambda: events.append(leaf.grad.item())))
        out.sum().backward()

    backward()
    leaf.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        backward()
    assert events == [2]


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_in_func_transform(transform):
    seen = []
    transform(lambda x: seen.append(private.in_func_transform()) or x.sum())(torch.ones(2))
    assert seen == [True] and not private.in_func_transform()


def test_a_functions_forward_turns_forward_gradients_off_and_no_grad_does_not():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * private.is_forward_grad_enabled()

    assert Asks.apply(torch.ones(())) == 0
    with torch.no_grad(), forward_ad.dual_level():
        assert private.is_forward_grad_enabled()


@pytest.mark.parametrize("name", sorted(private.TENSOR_METADATA | private.TENSOR_MEMORY))
def test_the_names_of_metadata_and_memory_reach_a_subclass(name):
    kind = spy_class()
    found = getattr(torch.ones(2).as_subclass(kind), name)
    if name not in ("_version", "_base"):
        found()
    # TypedStorage is made from the untyped one.
    assert name_of(kind.functions[0]) in (
        {name} | private.TENSOR_MEMORY if "storage" in name else {name}
    )


def test_clipping_a_list_uses_functions_with_the_foreach_prefix():
    kind = spy_class()
    parameter = nn.Parameter(torch.zeros(2))
    parameter.grad = torch.ones(2).as_subclass(kind)
    nn.utils.clip_grad_norm_([parameter], 1.0, foreach=True)
    names = set(map(name_of, kind.functions))
    assert {f"{private.FOREACH_PREFIX}norm", f"{private.FOREACH_PREFIX}mul_"} <= names


def test_torch_moves_and_marks_parameters_in_the_functions_named(process_group):
    kind, model = spy_class(nn.Parameter), nn.Linear(2, 2)
    model.weight.__class__ = kind
    model.double()
    nn.parallel.DistributedDataParallel(model)
    assert kind.callers | set(map(name_of, kind.functions)) >= private.PARAMETER_MOVERS - {
        "_has_compatible_shallow_copy_type"
    }
    assert not kind.callers & private.PARAMETER_MARKERS
    _apply_optimizer_in_backward(torch.optim.SGD, [model.weight], {"lr": 1})
    assert kind.callers >= private.PARAMETER_MARKERS


def test_a_module_keeps_what_it_registers_in_its_registries():
    module, child = nn.Module(), nn.Identity()
    module.first = module.second = child
    module.weight = nn.Parameter(torch.ones(1))
    module.register_buffer("count", torch.ones(1))
    held = [list(vars(module)[name]) for name in private.MODULE_REGISTRIES]
    assert held == [["count"], ["weight"], ["first", "second"]]
    assert private.children_of(module) == {"first": child, "second": child}
    private.children_of(module)["first"] = other = nn.ReLU()
    private.parameters_of(module)["type"] = nn.Parameter(torch.ones(1))
    assert module.first is other and list(module.state_dict()) == ["weight", "type", "count"]


@pytest.mark.parametrize(
    "register", [n for n in dir(nn.Module) if n.startswith("register_") and n.endswith("_hook")]
)
def test_every_kind_of_hook_is_found(register):
    module = nn.Identity()
    assert not private.call_hooks(module)
    getattr(module, register)(hook := lambda *_: None)
    assert private.call_hooks(module) == [hook] * ("ward" in register)
    assert any(getattr(module, name) for name in private.CALL_HOOKS) == ("ward" in register)
    assert any(getattr(module, name) for name in private.FORWARD_HOOKS) == ("forward" in register)


def test_unwrapped(process_group):
    model = nn.Linear(2, 2)
    compiled = torch.compile(model, backend="eager")
    assert dict(compiled.named_children()) == {private.COMPILED_CHILD: model}
    parallel = nn.parallel.DistributedDataParallel(compiled)
    for wrapped in (model, compiled, parallel, torch.compile(parallel, backend="eager")):
        assert private.unwrapped(wrapped) is model


@pytest.mark.parametrize("is_hidden", [True, False])
def test_the_compiler_leaves_a_hidden_class_and_its_properties_alone(is_hidden):
    class Own(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    class Holder:
        pass

    def shown(own):
        return own * 2

    torch.compiler.reset()
    shown.__code__ = shown.__code__.replace()  # The mark stays with the code.
    Holder.shown, graphs = property(shown), []
    private.hide_from_compiler(*[Own, Holder] * is_hidden)
    for work, argument in (
        (lambda own: own + 1, torch.ones(2).as_subclass(Own)),
        (shown, torch.ones(2)),
    ):
        torch.compile(work, backend=lambda graph, _: graphs.append(graph) or graph)(argument)
    assert len(graphs) == 2 * (not is_hidden)


def test_is_fx_or_fake():
    seen = []

    def function(x):
        seen.append(private.is_fx_or_fake())
        return x + 1

    torch.fx.symbolic_trace(function)
    make_fx(function)(torch.ones(1))
    with FakeTensorMode():
        function(torch.ones(1))
    function(torch.ones(1))
    assert seen == [True, True, True, False]


def test_is_profiling():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert private.is_profiling()
    assert not private.is_profiling()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_version_rises_with_each_change_through_any_view(device):
    tensor = torch.ones(2, device=device)
    before = private.version_of(tensor)
    tensor.sin()
    assert private.version_of(tensor) == before
    tensor.detach()[0].mul_(2)
    assert private.version_of(tensor) > before


def test_gradient_hooks():
    leaf = torch.ones(1, requires_grad=True)
    assert private.gradient_hooks(leaf) == private.gradient_hooks(leaf, accumulated=True) == {}
    leaf.register_hook(torch.neg)
    leaf.register_post_accumulate_grad_hook(print)
    assert list(private.gradient_hooks(leaf).values()) == [torch.neg]
    assert list(private.gradient_hooks(leaf, accumulated=True).values()) == [print]


def test_will_accumulate_tells_what_a_pass_was_asked_for():
    leaf, other, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    out = leaf * other
    out.register_hook(
        lambda _: seen.append(private.will_accumulate(out.grad_fn.next_functions[0][0]))
    )
    out.backward(retain_graph=True)
    out.backward(inputs=[other], retain_graph=True)
    torch.autograd.grad(out, leaf)
    assert seen == [True, False, None]


def test_torch_caller_finds_only_torchs_functions():
    def zero_grad():
        return (lambda: private.torch_caller({"zero_grad"}))()

    class Asks(nn.Parameter):
        grad = property(lambda _: found.append(private.torch_caller({"zero_grad"})))

    found, model = [], nn.Linear(1, 1, bias=False)
    model.weight.__class__ = Asks
    model.zero_grad()
    assert zero_grad() is None and found[0].f_locals["self"] is model


def test_a_state_dict_keeps_its_metadata_in_a_file(tmp_path):
    state = nn.Linear(1, 1).state_dict()
    private.metadata_of(state)["note"] = 7
    torch.save(state, tmp_path / "file")
    assert private.metadata_of(torch.load(tmp_path / "file"))["note"] == 7


def test_optimizer_marks():
    weight = nn.Parameter(torch.ones(1))
    assert private.optimizer_marks(weight) == private.marked_instances(weight) == []
    _apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": 0.5})
    assert private.optimizer_marks(weight) == [(torch.optim.SGD, {"lr": 0.5})]
    (optimizer,) = private.marked_instances(weight)
    optimizer.param_groups[0]["lr"] = 0.25
    weight.sum().backward()
    assert weight.item() == 0.75


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_is_flattened_by_fsdp(process_group, use_orig_params):
    model = nn.Linear(2, 2)
    assert not private.is_flattened_by_fsdp(model.weight)
    options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    parameters = list(FullyShardedDataParallel(model, **options).parameters())
    assert parameters and all(map(private.is_flattened_by_fsdp, parameters))


def test_torch_chooses_unscales_and_zeroes_parameters_in_the_functions_named(process_group):
    class Hashed(spy_class(nn.Parameter)):
        def __hash__(self):
            frames.append(private.torch_caller(private.FSDP_CHOOSERS, depth=1))
            return id(self)

    frames, model = [], nn.Linear(2, 2)
    model.weight.__class__ = Hashed
    nn.parallel.DistributedDataParallel(model)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
    scaler.scale(model.bias.sum()).backward()
    scaler.unscale_(optimizer), optimizer.zero_grad()
    assert Hashed.callers >= private.OPTIMIZER_CHORES
    assert len(Hashed.callers & private.DDP_CHOOSERS) == 2  # Torch has renamed one of them.
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    assert any(frame and "ignored_params" in frame.f_locals for frame in frames)
    assert isinstance(model.bias, DTensor)


def test_trees():
    tree = ((1, [2.0]), {"key": 3})
    leaves, structure = private.tree_flatten(tree)
    assert leaves == private.tree_leaves(tree) == [1, 2.0, 3]
    assert private.tree_unflatten("abc", structure) == (("a", ["b"]), {"key": "c"})
    assert private.tree_map(str, tree) == (("1", ["2.0"]), {"key": "3"})
    assert private.tree_map_only(int, str, tree) == (("1", [2.0]), {"key": "3"})


def test_any_names_load_strictly():
    children = private.AnyNames({name: nn.Linear(1, 1, bias=False) for name in ("a.b", "items")})
    state = children.state_dict()
    assert list(state) == ["a.b.weight", "items.weight"]
    children.load_state_dict(state)
    assert children.load_state_dict(state | {"c.weight": 1}, False).unexpected_keys == ["c.weight"]


def test_a_module_loads_its_own_entries_in_the_method_named():
    module, seen = nn.Linear(1, 1), []
    state = module.state_dict()
    private.metadata_of(state)[""]["note"] = 7
    vars(module)[private.STATE_LOADER] = lambda _, prefix, metadata, *rest: seen.append(metadata)
    module.load_state_dict(state, assign=True)
    assert seen[0]["note"] == 7 and seen[0][private.ASSIGNS]


@pytest.mark.parametrize("style", ["with a context", "without one", "decorated"])
def test_function_inputs(style):
    def ask(*_):
        return torch.tensor(float(any(own is given for own in private.function_inputs())))

    members = {
        "with a context": {"forward": lambda ctx, x: ask()},
        "without one": {"forward": lambda x: ask(), "setup_context": lambda *_: None},
        "decorated": {"forward": torch.amp.custom_fwd(ask, device_type="cpu")},
    }[style]
    asks = type(
        "Asks", (torch.autograd.Function,), {k: staticmethod(v) for k, v in members.items()}
    )
    given = torch.ones(())
    assert asks.apply(given) == 1 and asks.apply(given.clone()) == 0
    assert private.function_inputs() == []


def test_is_inside_function():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.tensor(float(private.is_inside_function()))

    assert Asks.apply(torch.ones((), requires_grad=True)) == 1
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not private.is_inside_function()


def test_dcp_reads_a_value_from_the_place_that_we_name(tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save({"one": torch.ones(3)}, checkpoint_id=tmp_path, no_dist=True)
    (place,) = dcp.FileSystemReader(tmp_path).read_metadata().storage_data.values()
    (file,) = tmp_path.glob("*.distcp")
    assert private.dcp_place(file.name, 0, file.stat().st_size) == place


def test_ddp_passes_over_hidden_marks(process_group, monkeypatch):
    class Elsewhere(nn.Parameter):
        pass

    def hooks_for(kind):
        model, hooks, ddp = nn.Linear(2, 2), [], nn.parallel.DistributedDataParallel
        monkeypatch.setattr(ddp, "register_comm_hook", lambda *given: hooks.append(given))
        model.weight = kind(torch.ones(2, 2))
        _apply_optimizer_in_backward(torch.optim.SGD, [model.weight], {"lr": 0.1})
        (wrapped := ddp(model))(torch.ones(2))
        assert len(wrapped._module_parameters) == 2
        return hooks

    # torch's own hook makes a stream, which a CUDA build cannot without a driver.
    overlap = "torch.distributed.algorithms.ddp_comm_hooks.optimizer_overlap_hooks"
    monkeypatch.setattr(f"{overlap}._apply_optim_in_backward_hook", lambda **_: None)
    private.hide_marks_from_ddp(Elsewhere)
    assert hooks_for(nn.Parameter) and not hooks_for(Elsewhere)
