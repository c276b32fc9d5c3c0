"""Which of the settings that a user has chosen nothing reads. That is observed, up to the end of the first step."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trainer.settings.base import Settings, settings_with


class UnreadSettings:
    """Until `end`, the Config has a subclass of its own class, in which each of those settings is a property."""

    def __init__(self, config: Settings, chosen: Collection[str]) -> None:
        self._config, self._class = config, type(config)
        self._reasons = {name: why for name, why in settings_with(self._class, "unread_if").items() if name in chosen}
        self._unread = set(self._reasons)
        if self._reasons:
            config.__class__ = _watching(self._class, self._reasons, self._unread)

    @contextmanager
    def also_watching(self, original: Settings) -> Iterator[None]:
        """A script's functions read the Config that the script has made, of which the Trainer has a copy."""
        plain = type(original)
        if self._unread and original is not self._config:
            reasons = {name: why for name, why in self._reasons.items() if name in plain.__dataclass_fields__}
            original.__class__ = _watching(plain, reasons, self._unread)
        try:
            yield
        finally:
            original.__class__ = plain

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For code that reads settings only to check or show them."""
        unread = self._unread.copy()
        try:
            yield
        finally:
            self._unread.update(unread)

    def end(self) -> dict[str, str]:
        """The settings that were not read, each with the likely reason."""
        self._config.__class__ = self._class
        unread = {name: why for name, why in self._reasons.items() if name in self._unread}
        self._unread.clear()
        return unread


def _watching(plain: type[Settings], reasons: Mapping[str, str], unread: set[str]) -> type[Settings]:
    """`plain` may be watching for another purpose, and then goes on doing so."""

    def watched(name: str) -> property:
        inner = getattr(plain, name, None)

        def read(config: Settings) -> Any:
            unread.discard(name)
            return inner.__get__(config) if isinstance(inner, property) else vars(config)[name]

        return property(read, lambda config, value: vars(config).update({name: value}))

    def mark_used(config: Settings, role: Mapping[str, str]) -> None:
        unread.difference_update(name for name, why in reasons.items() if why == role["unread_if"])
        plain.mark_used(config, role)

    members = {
        **{name: watched(name) for name in reasons},
        "mark_used": mark_used,
        "__eq__": lambda config, other: isinstance(other, Settings) and vars(config) == vars(other),
        "__reduce_ex__": lambda config, protocol: (object.__new__, (_unwatched(plain),), vars(config).copy()),
        "__dataclass_fields__": plain.__dataclass_fields__,
        "__module__": plain.__module__,
        "__qualname__": plain.__qualname__,
        "__slots__": (),
        "_is_watching": True,
    }
    return type(plain.__name__, (plain,), members)


def _unwatched(kind: type) -> type:
    return next(each for each in kind.__mro__ if "_is_watching" not in vars(each))
