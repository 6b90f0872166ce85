"""The private names of torch appear only in utils/torch_private.py, and each has a test."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

ROOT = Path(__file__).parents[2]
HOME = ROOT / "client/rowbank/utils/torch_private.py"
SOURCES = {
    ".".join(path.relative_to(ROOT / part).with_suffix("").parts): path.read_text()
    for part in ("client", "gpu_kernels", "proto", "server")
    for path in sorted((ROOT / part).rglob("*.py"))
    if "_pb2" not in path.name and path != HOME
}
# The private names of other libraries, and words that only look like names.
NOT_TORCHS = {
    *("_asdict", "_replace", "_exit", "_getframe", "_register_atexit", "_thread"),  # Python's.
    *("_feature_names", "_embedding_names", "_embedding_bag_collection"),  # TorchRec's.
    *("_feature_processors", "_device", "_init_weights"),  # TorchRec's, and transformers'.
    *("_load_pretrained_model", "_finalize_model_loading"),  # transformers'.
    *("_hf_peft_config_loaded", "_get_output_dir", "_issue_warnings_after_load"),  # The same.
    *("_nrt", "_cython", "_credentials"),  # Numba's and gRPC's.
    *("_temporary", "_SUCCESS", "_delta_log", "_scale", "_scale_inv"),  # In other people's files.
    *("_rowbank", "_rowbank_table", "_rowbank_attributes", "_pinned", "_norm"),
}
SAMPLES = [
    nn.Module(),
    torch.ones(1),
    torch.optim.Optimizer([torch.ones(1)], {}),
    torch.amp.GradScaler("cpu"),
]
TORCHS = {name for sample in SAMPLES for name in dir(sample)}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def defined_in(tree):
    """The names that the code gives to functions, classes, variables and attributes of `self`."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.arg(arg=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
            ):
                yield name


OURS = {name for text in SOURCES.values() for name in defined_in(ast.parse(text))}


def foreign_names(text, class_named):
    """The private names that the code uses or overrides, and that may be torch's."""

    def inherits(owner, name):
        having = tuple(type(sample) for sample in SAMPLES if name in dir(sample))
        return owner and issubclass(class_named(owner), having)

    def visit(node, owner):
        names, on_self = [], False
        match node:
            case ast.ClassDef():
                owner = node.name
            case ast.Attribute(value=ast.Name(id="self"), attr=name) | ast.FunctionDef(name=name):
                names, on_self = [name], True
            case (
                ast.Attribute(attr=name)
                | ast.keyword(arg=str(name))
                | ast.Constant(value=str(name))
            ):
                names = name.split(".")
            case ast.Import() | ast.ImportFrom():
                names = re.findall(r"\w+", ast.unparse(node))
            case ast.JoinedStr():  # Its pieces are ends of words.
                node = ast.Tuple(
                    [part for part in node.values if not isinstance(part, ast.Constant)]
                )
        for name in filter(is_private, names):
            clashes = name in TORCHS - NOT_TORCHS and (not on_self or inherits(owner, name))
            if clashes or name not in OURS | NOT_TORCHS:
                yield f"{name} in line {node.lineno}"
        for child in ast.iter_child_nodes(node):
            yield from visit(child, owner)

    return list(visit(ast.parse(text), None))


def test_no_other_module_uses_one():
    def found_in(module):
        return foreign_names(SOURCES[module], lambda name: getattr(import_module(module), name))

    found = {module: found_in(module) for module in SOURCES}
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "code",
    [
        "torch._C.anything()",
        "from torch.utils._pytree import tree_map",
        "from torch.fx import _symbolic_trace",
        "import torch._dynamo",
        "importlib.import_module('torch.distributed.fsdp._fully_shard')",
        "getattr(model, '_orig_mod', model)",
        "vars(weight).get('_optimizer_classes')",
        "tensor._version",
        "model._modules",
        "scaler._found_inf_per_device(optimizer)",
        "parameter._is_new_in_torch = True",
        "class Ours(nn.Module):\n  def _apply(self, fn): ...",
        "class Ours(nn.Module):\n  def names(self): return self._parameters",
    ],
)
def test_each_way_of_using_one_is_noticed(code):
    assert foreign_names(code, lambda name: nn.Module)


def test_everything_that_the_module_offers_is_tested():
    tests = (ROOT / "tests/training/test_torch_private.py").read_text()
    statements = ast.parse(HOME.read_text()).body
    offered = {node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    offered |= {
        name
        for node in statements
        if isinstance(node, ast.Assign)
        for name in defined_in(node.targets[0])
    }
    assert len(offered) > 30
    assert {
        n for n in offered if not is_private(n) and not re.search(rf"private\.{n}\b", tests)
    } == set()
