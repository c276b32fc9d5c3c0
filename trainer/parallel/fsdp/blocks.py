"""The blocks of a model: the modules whose weights are gathered together, and only while each one runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torch import nn

from trainer.core.errors import UsageError
from trainer.libraries.transformers_internals import unsplittable_classes

_LISTS = nn.ModuleList, nn.Sequential


def find_blocks(model: nn.Module, class_names: Sequence[str] = ()) -> list[nn.Module]:
    """The layers that a model of `transformers` says must stay whole, or else the items of its lists of layers."""
    named = {*class_names} or {name for layer in model.modules() for name in unsplittable_classes(layer)}
    return list(dict.fromkeys(_of_classes(model, named))) or list(dict.fromkeys(_in_lists(model)))


def _of_classes(module: nn.Module, names: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if type(child).__name__ in names else _of_classes(child, names)


def _in_lists(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_item = isinstance(module, _LISTS) and type(child).forward is not nn.Module.forward
        if is_item and _size(child) and not _is_stage(child):
            yield child
        elif not isinstance(child, nn.utils.parametrize.ParametrizationList):
            yield from _in_lists(child)


def _is_stage(module: nn.Module) -> bool:
    """Whether most of it is a list of composite layers. A transformer's block has at most a list of plain ones."""
    lists = (each for each in (module, *module.children()) if isinstance(each, _LISTS))
    return any(2 * sum(_size(item) for item in each if any(item.children())) > _size(module) for each in lists)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def checked_blocks(models: Mapping[str, nn.Module], blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """Without those that share a weight with a layer outside them. Their weights are gathered for a whole pass."""
    layers = {layer: path for name, model in models.items() for path, layer in model.named_modules(prefix=name)}
    holders = defaultdict(set)
    for layer in layers:
        for parameter in layer.parameters(recurse=False):
            holders[parameter].add(layer)
    parents = defaultdict(set)
    for layer in layers:
        for child in layer.children():
            parents[child].add(layer)
    chosen = dict.fromkeys(blocks)
    kept = []
    for block in chosen:
        if block not in layers or type(block).forward is nn.Module.forward:
            raise UsageError(
                f"blocks_to_shard gave a {type(block).__name__}. Give layers of the model that it calls, such as the "
                "items of a ModuleList."
            )
        _, *inner = members = list(block.modules())
        for nested in (layer for layer in inner if layer in chosen):
            raise UsageError(f"blocks_to_shard gave both {layers[block]} and {layers[nested]} in it. Give only one.")
        users = {user for each in block.parameters() for user in holders[each]}
        users |= {user for layer in inner if _size(layer) for user in parents[layer]}
        if _size(block) and users <= set(members):
            kept.append(block)
    return kept
