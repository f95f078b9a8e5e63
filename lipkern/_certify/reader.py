"""Turns the nodes of an exported graph into steps and constants."""

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from .._layers.registry import is_layer
from .._utils.compat import OpOverload, list_op_arguments, tree_leaves, tree_map_only
from .graph import Step
from .locations import ModuleLocation, ModuleLocator
from .registry import CallRecorder

# Operations that read only the shape and dtype of one argument.
SHAPE_ONLY_ARGUMENTS = {
    **{f"{fill}_like": "self" for fill in ("zeros", "ones", "full", "empty", "rand", "randn")},
    **{f"new_{fill}": "self" for fill in ("zeros", "ones", "full", "empty")},
    **dict.fromkeys(("copy", "fill", "zero"), "self"),
    "type_as": "other",
}


def is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def get_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def run_program(program: ExportedProgram, inputs: tuple[Any, ...]) -> list[Any]:
    return _select_user_outputs(program, program.graph_module(*_bind_inputs(program, inputs)))


def _bind_inputs(program: ExportedProgram, inputs: tuple[Any, ...]) -> list[Any]:
    """The value of each of the graph's placeholders."""
    state, leaves = {**program.state_dict, **program.constants}, iter(tree_leaves(inputs))
    return [
        next(leaves) if spec.kind == InputKind.USER_INPUT else state.get(spec.target or "")
        for spec in program.graph_signature.input_specs
    ]


def _select_user_outputs(program: ExportedProgram, results: Any) -> list[Any]:
    pairs = zip(program.graph_signature.output_specs, results, strict=True)
    return [result for spec, result in pairs if spec.kind == OutputKind.USER_OUTPUT]


class GraphReader:
    """Runs the exported graph on one input, and creates a step per input-dependent node."""

    def __init__(self, root: nn.Module, recorder: CallRecorder, locator: ModuleLocator) -> None:
        self.calls = recorder.calls
        self.locator = locator
        # The paths in the graph start at the module that was exported, whose child is the model.
        self.modules = dict(root.named_modules(remove_duplicate=False))
        self.modules[""] = self.modules["model"]
        self.values: dict[fx.Node, Any] = {}
        self.steps: dict[fx.Node, Step] = {}
        self._multi_output_steps: dict[fx.Node, Step] = {}
        self.inputs: list[Step] = []
        self.tensor_names: dict[fx.Node, str] = {}

    def read_program(self, program: ExportedProgram, inputs: tuple[Any, ...]) -> list[fx.Node]:
        """Reads the nodes that the outputs depend on, and returns the output nodes."""
        graph, specs = program.graph, program.graph_signature.input_specs
        placeholders = graph.find_nodes(op="placeholder")
        for node, spec, x in zip(placeholders, specs, _bind_inputs(program, inputs), strict=True):
            self.values[node] = x
            if spec.kind != InputKind.USER_INPUT:
                self.tensor_names[node] = self._get_tensor_name(spec.target or node.name)
            elif is_float(x):
                location = self._get_location(node)
                self.steps[node] = Step("input", None, {}, x.shape, x.dtype, location)
                self.inputs.append(self.steps[node])
        results = _select_user_outputs(program, graph.output_node().args[0])
        outputs = [node for node in results if isinstance(node, fx.Node)]
        required = set(outputs)
        for node in reversed(graph.nodes):
            if node in required:
                required.update(node.all_input_nodes)
        for node in graph.nodes:
            if node in required and node.op == "call_function":
                self._read_node(node)
        return outputs

    def _read_node(self, node: fx.Node) -> None:
        op: Any = node.target
        location = self._get_location(node)
        if op is operator.getitem:
            return self._select_output(node, *node.args)  # type: ignore[arg-type]
        if not isinstance(op, OpOverload):
            raise location.make_error(
                op.__name__, "control flow and data-dependent sizes have no bound"
            )
        name = op.overloadpacket.__name__ if op.namespace == "aten" else op.name()
        args = bind_arguments(op, node.args, node.kwargs)
        if isinstance(template := args.get(SHAPE_ONLY_ARGUMENTS.get(name, "")), fx.Node):
            args[SHAPE_ONLY_ARGUMENTS[name]] = torch.zeros_like(self.values[template])
        depends_on_input = any(
            isinstance(n, fx.Node) and n in self.steps for n in tree_leaves(args)
        )
        if not depends_on_input and torch.Tag.nondeterministic_seeded in op.tags:
            raise location.make_error(name, "it draws random numbers, even in eval mode")
        if name == "lipkern_certify::registered":
            name, op, args = "registered", self.calls[args["call"]], {"input": args["input"]}
            value = op.forward(self.values[args["input"]])
        else:
            value = op(**tree_map_only(fx.Node, self.values.__getitem__, args))
        if name in ("empty", "empty_like", "new_empty"):
            value.zero_()  # uninitialised memory may contain NaN
        self.values[node] = value
        if not depends_on_input:
            return None
        first = tree_leaves(value)[0]
        if not isinstance(first, Tensor):
            raise location.make_error(name, "it converts an activation to a Python number")
        if name == "pad" and not any(args["pad"]):  # It would hide a pattern from the rules.
            name, op, args = "alias", torch.ops.aten.alias.default, {"self": args["self"]}
        if name == "rms_norm" and args["eps"] is None:  # The search runs in other dtypes.
            args["eps"] = torch.finfo(torch.promote_types(first.dtype, torch.float32)).eps
        label = self._get_label(node, location, name)
        args = tree_map_only(fx.Node, lambda n: self._resolve_argument(n, location, name), args)
        args = tree_map_only(Tensor, lambda constant: constant.detach().cpu(), args)
        step = Step(name, op, args, first.shape, first.dtype, location, label=label)
        if value is first:
            self.steps[node] = step
        else:
            self._multi_output_steps[node] = step
        return None

    def _select_output(self, node: fx.Node, results: fx.Node, index: int) -> None:
        value = self.values[node] = self.values[results][index]
        if results in self._multi_output_steps:
            self.steps[node] = dataclasses.replace(
                self._multi_output_steps[results],
                shape=value.shape,
                dtype=value.dtype,
                output=index,
            )

    def _resolve_argument(self, node: fx.Node, location: ModuleLocation, operation: str) -> Any:
        if node in self.steps:
            return self.steps[node]
        value = self.values[node]
        if not isinstance(value, Tensor):
            return value
        if value.numel() and value.sum().isnan() and value.isnan().any():  # the sum is faster
            name = f"'{self.tensor_names[node]}'" if node in self.tensor_names else "a constant"
            raise location.make_error(operation, f"{name} contains NaN")
        return value

    def _get_module(self, node: fx.Node) -> nn.Module:
        paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        return self.modules[next((path for path in reversed(paths) if path in self.modules), "")]

    def _get_location(self, node: fx.Node) -> ModuleLocation:
        return self.locator.get_location(self._get_module(node))

    def _get_tensor_name(self, target: str) -> str:
        path, _, name = target.rpartition(".")
        prefix = (
            self.locator.get_location(self.modules[path]).name if path in self.modules else path
        )
        return f"{prefix}.{name}".lstrip(".")

    def _get_label(self, node: fx.Node, location: ModuleLocation, operation: str) -> str:
        """The module's name; for a functional call its weight's, or else the node's."""
        if operation == "registered" or is_layer(self._get_module(node)):
            return location.name
        stored = (n for n in node.all_input_nodes if n in self.tensor_names)
        names = (self.tensor_names[n] for n in stored if self.values[n].dim() > 1)
        return next(names, f"{location.name}.{node.name}".lstrip("."))


def bind_arguments(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """All of the operation's arguments by name, in schema order and with defaults."""
    schema = list_op_arguments(op)
    given = dict(zip([arg.name for arg in schema], args, strict=False), **kwargs)
    return {arg.name: given.get(arg.name, arg.default_value) for arg in schema}
