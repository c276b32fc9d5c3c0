"""Running a step's models and its loss through torch.compile.

Each model has graphs of its own, and the loss is compiled around it. What a loss reads of its task changes from step
to step, and would otherwise have the model compiled again. Likewise a model is compiled around its repeated blocks.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from operator import getitem
from typing import Any

import torch
from accelerate.utils import TorchDynamoPlugin
from torch import Tensor, nn

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.libraries.compiler_internals import compiler_errors, compiler_options, count_compiled_graphs
from trainer.settings.config import DeviceSettings

LossFn = Callable[[Any], Any]

_FEWEST_REPEATS = 3


def _options_of(settings: DeviceSettings) -> tuple[dict[str, Any], bool]:
    """The arguments of `torch.compile`, and whether repeated blocks are compiled once. A launcher may name both."""
    launcher = TorchDynamoPlugin()
    options: dict[str, Any] = {"mode": None if settings.compile is True else settings.compile}
    if launcher.backend == "NO":
        return options, not uses_cuda_graphs(settings)
    options |= {"backend": launcher.backend.value.lower(), "fullgraph": launcher.fullgraph, "dynamic": launcher.dynamic}
    return options, launcher.use_regional_compilation


def uses_cuda_graphs(settings: DeviceSettings) -> bool:
    """Whether the mode asks for them. What they require is then done on any device, so that CPU tests cover it."""
    is_backend = bool(settings.compile) and TorchDynamoPlugin().backend == "CUDAGRAPHS"
    return is_backend or settings.compile in ("reduce-overhead", "max-autotune")


class Compiler:
    """The models are changed only while a step runs, so they keep their classes and keys, and evaluate eagerly."""

    def __init__(self, models: Collection[nn.Module], settings: DeviceSettings) -> None:
        options, by_blocks = _options_of(settings)
        blocks = [block for model in models for block in repeated_blocks(model)] if by_blocks else []
        layers = dict.fromkeys([*models, *blocks])
        self._forwards = []
        for layer in layers:
            has_breaks = any(part in layers for part in layer.modules() if part is not layer)
            own = options | {"fullgraph": False} if has_breaks else options
            self._forwards.append(_CompiledForward(layer, own, uses_cuda_graphs(settings)))
        # No number in a loss is taken for a constant, so a resumed run compiles it as an unbroken one has it.
        self._call = torch.compile(_call, backend=options.get("backend", "inductor"), dynamic=True)
        self._is_first_step = True

    def loss(self, loss_fn: LossFn) -> LossFn:
        def compiled(batch: Any) -> Any:
            with compiler_options(suppress_errors=True):  # A part that cannot be compiled runs as it is.
                return self._call(loss_fn, batch)

        return compiled

    @contextmanager
    def step(self) -> Iterator[None]:
        """In the first, the run is refused if torch fails to compile a model, or compiles nothing."""
        forwards = [each for each in self._forwards if vars(each.layer).get("forward") is each.own_forward]
        for each in forwards:
            vars(each.layer)["forward"] = each
        try:
            yield
        except compiler_errors() as error:
            reason = "\n".join(str(error).strip().splitlines()[:8])
            raise UsageError(f"--compile does not work here, so remove it. torch says:\n{reason}") from error
        finally:
            for each in forwards:
                if vars(each.layer).get("forward") is each:  # Otherwise the step has given it another.
                    del vars(each.layer)["forward"]
                    vars(each.layer).update({"forward": each.own_forward} if each.own_forward else {})
        if self._is_first_step and not count_compiled_graphs():
            raise UsageError(
                "--compile has compiled nothing, because TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE or "
                "torch.compiler.disable switches the compiler off. Remove that, or --compile."
            )
        self._is_first_step = False


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _CompiledForward:
    """Stands in for a layer's `forward`. A graph that is being traced ends here, and this one is run."""

    def __init__(self, layer: nn.Module, options: dict[str, Any], copies_outputs: bool) -> None:
        self.layer = layer
        self.own_forward = vars(layer).get("forward")
        self._original = layer.forward
        functools.update_wrapper(self, self._original, updated=())
        # Without a frame around it, torch 2.11 skips a `forward` of its own, such as nn.Sequential's.
        with compiler_options(wrap_top_frame=type(layer).forward.__module__.startswith("torch.")):
            self._compiled = torch.compile(self._original, **options)
        self._copies_outputs = copies_outputs

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer gets its own plain `forward`."""
        return _call, (getitem, [self._original], 0)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with compiler_options(suppress_errors=False, assume_static_by_default=True):  # These differ for the loss.
            outputs = self._compiled(*args, **kwargs)
        # A CUDA graph's next run overwrites its outputs, and a task may keep them for a later update or for its logs.
        return map_tensors(Tensor.clone, outputs) if self._copies_outputs else outputs


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost items of its lists whose class has one form throughout, so that one graph serves them all."""
    by_class: dict[type, list[nn.Module]] = defaultdict(list)
    for layer in model.modules():
        for item in layer.children() if isinstance(layer, nn.ModuleList | nn.Sequential) else ():
            if list(item.children()) and type(item).forward not in (nn.Module.forward, nn.Sequential.forward):
                by_class[type(item)].append(item)
    kinds = (items for items in by_class.values() if len(items) >= _FEWEST_REPEATS and len(set(map(repr, items))) == 1)
    blocks = [block for items in kinds for block in items]
    inner = {layer for block in blocks for layer in block.modules() if layer is not block}
    return [block for block in blocks if block not in inner]
