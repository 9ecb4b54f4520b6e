"""Split a classifier in two, so that its frozen backbone runs only once per image."""

import inspect
from functools import cached_property

import torch
from torch import Tensor, fx, nn

from fmc_utils.images.io import Images
from fmc_utils.models.base import ImageModel


class Tail(nn.Module):
    """The last stages of a classifier, as a module that takes intermediate features.

    `tail(tail.features(images))` equals `model(images)`. The tail shares the model's network, whose
    weights keep their names.

    Args:
        model: A model from `load_classifier`, whose network `torch.fx` can trace.
        first_module_name: The name of the tail's first module in `model.network`, such as
            "layer4.1".

    Raises:
        TypeError: If `model` is not from `load_classifier`.
        ValueError: If the network cannot be traced, has no such module, does not call it exactly
            once, or has a skip connection around it.
    """

    def __init__(self, model: ImageModel, first_module_name: str) -> None:
        super().__init__()
        if not isinstance(model, ImageModel):
            raise TypeError(f"model must come from load_classifier, got {type(model).__name__}")
        self.model = model
        self.first_module_name = first_module_name
        self._graphs  # noqa: B018 (an invalid split must fail at construction)

    @property
    def network(self) -> nn.Module:
        """The whole network, including the stages before the tail."""
        return self.model.network

    @torch.no_grad()
    def features(self, images: Images) -> Tensor:
        """Preprocess images and run the stages before the tail, without gradients.

        Args:
            images: RGB images in [0, 1], [B, 3, H, W] or any other form that the model accepts.

        Returns:
            The inputs of the tail's first module, [B, ...], in the model's precision and on the
            device of `images`. A single image has no batch dimension.
        """
        backbone_graph, _ = self._graphs
        backbone = fx.Interpreter(self.network, graph=backbone_graph)

        def extract_features(crops: Tensor) -> Tensor:
            return backbone.run(self.model.normalize_crops(crops)).to(crops.device)

        return self.model.map_crops(extract_features, images)

    def forward(self, features: Tensor) -> Tensor:
        """Run the tail.

        Args:
            features: A batch from `Tail.features`, [B, ...].

        Returns:
            The logits, float32 [B, classes], on the device of `features`.
        """
        _, tail_graph = self._graphs
        inputs = features.to(next(self.network.parameters()))
        logits = fx.Interpreter(self.network, graph=tail_graph).run(inputs)
        return logits.float().to(features.device)

    @cached_property
    def _graphs(self) -> tuple[fx.Graph, fx.Graph]:
        return _split_network(self.network, self.first_module_name)

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in super().__getstate__().items() if key != "_graphs"}


def _split_network(network: nn.Module, module_name: str) -> tuple[fx.Graph, fx.Graph]:
    """Return the graphs of `network` before the module `module_name`, and from it onward."""

    class Tracer(fx.Tracer):
        def is_leaf_module(self, module: nn.Module, name: str) -> bool:
            return not module_name.startswith(f"{name}.")

    if not module_name or module_name not in dict(network.named_modules()):
        child_names = ", ".join(name for name, _ in network.named_children())
        raise ValueError(
            f"first_module_name must name a module of the network, got {module_name!r}; "
            f"its top-level modules are {child_names}"
        )
    optional_parameters = list(inspect.signature(network.forward).parameters.values())[1:]
    defaults = {parameter.name: parameter.default for parameter in optional_parameters}
    try:
        graph = Tracer().trace(network, defaults)
    except Exception as error:  # tracing runs the network's own code on proxy tensors
        raise ValueError(
            f"model must be traceable by torch.fx to be split before {module_name!r}: {error}"
        ) from error
    calls = graph.find_nodes(op="call_module", target=module_name)
    if len(calls) != 1:
        raise ValueError(
            f"first_module_name must name a module that is called once, got {module_name!r}, "
            f"which is called {len(calls)} times"
        )
    input_node = next(iter(graph.nodes))
    split_node = calls[0].args[0]
    (output_node,) = graph.find_nodes(op="output")
    backbone_graph = _extract_subgraph(input_node, split_node, module_name)
    tail_graph = _extract_subgraph(split_node, output_node.args[0], module_name)
    return backbone_graph, tail_graph


def _extract_subgraph(input_node: fx.Node, output_node: fx.Node, module_name: str) -> fx.Graph:
    """Copy the part of a traced graph that computes `output_node` from `input_node` alone."""
    graph = fx.Graph()
    copies = {input_node: graph.placeholder("x")}

    def copy_node(node: fx.Node) -> fx.Node:
        if node not in copies:
            if node.op == "placeholder":
                raise ValueError(
                    "first_module_name must name a module that no skip connection bypasses, "
                    f"got {module_name!r}"
                )
            copies[node] = graph.node_copy(node, copy_node)
        return copies[node]

    graph.output(copy_node(output_node))
    return graph
