"""Modules as functions of their weights, and a model's division into base and head."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedloom.core.streams import restoring
from fedloom.core.trees import Batch, Output, Work
from fedloom.core.weights import Weights
from fedloom.settings.errors import Refused
from fedloom.settings.names import choose

Criterion = Callable[[Tensor, Tensor], Tensor]


class Part:
    """A module called with weights that it does not own: `part(weights, x)`.

    Its weights are the trainable parameters and the persistent buffers, under their `state_dict` names. A
    tied tensor appears once, under its first name. Frozen parameters stay in the module, as constants.
    """

    def __init__(self, module: nn.Module, prefix: str = "") -> None:
        self.module, self.prefix = module, prefix
        self._aliases: dict[str, str] = {}  # every name in the state_dict -> the name in the weights
        first: dict[int, str] = {}
        params: dict[str, Tensor] = {}
        buffers: dict[str, Tensor] = {}
        buffer_names = dict(module.named_buffers(remove_duplicate=False))
        for path, tensor in module.state_dict(keep_vars=True).items():
            trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad
            if trained or path in buffer_names:
                name = self._aliases[path] = first.setdefault(id(tensor), prefix + path)
                (params if trained else buffers)[name] = tensor.detach().contiguous()
        self.initial = Weights(params, buffers)
        self.names = frozenset(self.initial)

    def __call__(self, weights: Weights, *inputs: Any, train: bool = False) -> Any:
        """Run the module. In training mode it updates the buffers of `weights` in place."""
        with self._holding(weights, train) as module:
            return module(*inputs)

    def names_in(self, kind: type | tuple[type, ...]) -> frozenset[str]:
        """The weights of all layers of a type."""
        layers = self.module.named_modules(remove_duplicate=False)
        return frozenset().union(
            *(self.names_under(path) for path, layer in layers if isinstance(layer, kind))
        )

    def names_under(self, path: str) -> frozenset[str]:
        """The weights of the submodule at `path`."""
        start = f"{path}." if path else ""
        return frozenset(name for alias, name in self._aliases.items() if alias.startswith(start))

    def state_dict(self, weights: Weights) -> dict[str, Tensor]:
        """What `load_state_dict` of the module expects, frozen and tied tensors included."""
        own = {path: value for path, value in self.module.state_dict().items() if isinstance(value, Tensor)}
        return own | {path: weights[name] for path, name in self._aliases.items()}

    @contextmanager
    def _holding(self, weights: Weights, train: bool, under: str = "") -> Iterator[nn.Module]:
        """The submodule `under`, with `weights` in place of its own tensors."""
        swapped = []
        try:
            for alias, name in self._aliases.items():
                if not under or alias.startswith(f"{under}."):
                    path, _, attribute = alias.rpartition(".")
                    layer = self.module.get_submodule(path)
                    table: Any = layer._buffers if attribute in layer._buffers else layer._parameters
                    swapped.append((table, attribute, table[attribute], weights[name]))
                    table[attribute] = weights[name]
            yield self.module.train(train).get_submodule(under)
            for table, attribute, _, given in swapped:
                if train and table[attribute] is not given:  # a buffer that was assigned anew
                    given.copy_(table[attribute].detach())
        finally:
            for table, attribute, own, _ in reversed(swapped):
                table[attribute] = own


class Network(Part):
    """The run's model. `net(weights, x)` gives `features`, which enter the head, and `logits`."""

    def __init__(
        self,
        module: nn.Module,
        sample: Tensor,
        head: str | None = None,
        criterion: Criterion = nn.functional.cross_entropy,
        prefix: str = "",
        build: Callable[[], nn.Module] | None = None,
    ) -> None:
        """Learn the model's structure by running a copy of it on `sample`, a small batch."""
        super().__init__(module, prefix)
        self._build = build
        self.sample, self.criterion = sample, criterion
        calls, logits, self.stateful = _probe(module, sample)
        linear = [path for path, layer, _, _ in calls if isinstance(layer, nn.Linear)]
        ran = {path: features for path, _, features, _ in calls if isinstance(features, Tensor)}
        self.head_path = choose("head", head, filter(None, ran)) if head else linear[-1] if linear else None
        self.classes = logits.shape[-1]
        self.width = (logits if self.head_path is None else ran[self.head_path]).shape[-1]
        self.dtype = logits.dtype
        self.batch_norm = any(isinstance(layer, _BatchNorm) for layer in module.modules())
        self.layers = tuple(dict.fromkeys(path for path, layer, _, _ in calls if _own_parameters(layer)))
        self.ends_in_head = any(path == self.head_path and output is logits for path, _, _, output in calls)
        self.cost = sum(_products(layer, output) for _, layer, _, output in calls) // len(sample)
        self._pristine = module

    @property
    def head_names(self) -> frozenset[str]:
        if self.head_path is None:
            raise Refused(
                "This algorithm needs the model's head, but no nn.Linear runs in it. "
                "Name the submodule that makes the logits with the setting `head`."
            )
        return self.names_under(self.head_path)

    @property
    def linear_head(self) -> tuple[str, ...]:
        """The names of the head's weight and, if it has one, its bias."""
        names = sorted(self.head_names, key=lambda name: -self.initial[name].ndim)
        if not names or not isinstance(self.module.get_submodule(self.head_path or ""), nn.Linear):
            raise Refused("This algorithm needs a head that is one trainable nn.Linear. Name it with `head`.")
        return tuple(names)

    def last_layers(self, count: int) -> frozenset[str]:
        """The weights of the head and of the `count` − 1 layers before it."""
        before = [path for path in self.layers if not self.names_under(path) <= self.head_names][::-1]
        return self.head_names.union(*map(self.names_under, before[: count - 1])) if count else frozenset()

    @property
    def in_order(self) -> list[str]:
        """The names of the parameters that take part, from the input to the output."""
        place = {path: index for index, path in enumerate(self.layers)}
        owned = [(place.get(alias.rpartition(".")[0]), name) for alias, name in self._aliases.items()]
        used = [(index, name) for index, name in owned if index is not None and name in self.initial.params]
        return list(dict.fromkeys(name for _, name in sorted(used, key=lambda pair: pair[0])))

    @property
    def base_names(self) -> frozenset[str]:
        return self.names - self.head_names

    def __call__(self, weights: Weights, x: Tensor, *, train: bool = False) -> Output:  # type: ignore[override]
        features: list[Tensor] = []
        with self._holding(weights, train) as module:
            if train and len(x) == 1:  # one sample has no batch statistics: use the running ones
                for layer in module.modules():
                    if isinstance(layer, _BatchNorm):
                        layer.eval()
            head = module.get_submodule(self.head_path or "")
            with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
                logits = module(x)
        return Output(features=logits if self.head_path is None else features[-1], logits=logits)

    def anew(self, prefix: str) -> "Network":
        """Another model of this kind, with weights drawn afresh and named `<prefix>…`."""
        module = self._build() if self._build else copy.deepcopy(self._pristine).cpu()
        for layer in () if self._build else module.modules():
            if _own_parameters(layer) and callable(reset := getattr(layer, "reset_parameters", None)):
                reset()
        module = module.to(self.sample.device, self.dtype)
        return Network(module, self.sample, self.head_path, self.criterion, prefix)

    def evaluate(self, work: Work, batch: Batch) -> Output:
        return self(work.weights, batch.x)

    def head(self, weights: Weights, features: Tensor, *, train: bool = False) -> Tensor:
        """The head alone; `weights` need hold no more than that."""
        with self._holding(weights.only(self.head_names), train, self.head_path or "") as head:
            return head(features)

    def reset(self) -> None:
        """Forget what the module noted in attributes or unsaved buffers, so that no client sees another's."""
        if self.stateful:
            self.module = copy.deepcopy(self._pristine, {id(p): p for p in self._pristine.parameters()})


def _own_parameters(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters(recurse=False))


def _products(layer: nn.Module, output: Any) -> int:
    """Roughly, the multiplications of one call."""
    weight = layer._parameters.get("weight")
    if weight is None or not isinstance(output, Tensor):
        return sum(parameter.numel() for parameter in layer.parameters(recurse=False))
    return output.numel() * weight.numel() // len(weight)


def _hidden(module: nn.Module) -> list[Any]:
    """Everything that a module can remember outside its state_dict."""

    def seen(value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            return id(value), value._version
        if isinstance(value, nn.Module) or callable(value) or not depth:
            return id(value)
        if isinstance(value, list | tuple | set):
            return [seen(item, depth - 1) for item in value]
        if isinstance(value, torch.Generator):
            return value.get_state().tolist()
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if fields:
            return [(key, seen(item, depth - 1)) for key, item in fields.items()]
        return hash(value.tobytes()) if hasattr(value, "tobytes") else _state_of(value)

    skipped = vars(nn.Module()).keys()
    return [
        [(name, seen(value, 4)) for name, value in vars(layer).items() if name not in skipped]
        + [seen(layer._buffers[name], 1) for name in layer._non_persistent_buffers_set]
        for layer in module.modules()
    ]


def _state_of(value: Any) -> Any:
    """The state of a private generator of NumPy's, and the text of anything else."""
    return repr(value.bit_generator.state if hasattr(value, "bit_generator") else value)


def _probe(module: nn.Module, sample: Tensor) -> tuple[list[tuple[str, nn.Module, Any, Any]], Tensor, bool]:
    """Run a copy. Returns each layer's call in the order they end, the logits, and whether it keeps state."""
    module = copy.deepcopy(module)
    calls: list[tuple[str, nn.Module, Any, Any]] = []
    paths = {layer: path for path, layer in module.named_modules()}
    before = _hidden(module)
    with restoring(sample.device), torch.no_grad():
        try:
            trained = module.train()(sample)
            stateful = _hidden(module) != before
            for layer in paths:
                layer.register_forward_hook(
                    lambda layer, args, out: calls.append((paths[layer], layer, args and args[0], out))
                )
            logits = module.eval()(sample)
        except Exception as error:
            raise Refused(
                f"The model fails on samples of shape {tuple(sample.shape[1:])}: {error}\n"
                "Give it the parameters `shape` and `classes` to size its layers from the data."
            ) from error
    for output in (trained, logits):
        if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != len(sample):
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise Refused(f"The model must return logits of shape (batch, classes), but returned {found}.")
    return calls, logits, stateful or _hidden(module) != before
