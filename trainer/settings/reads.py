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
    def watched(name: str) -> property:
        def read(config: Settings) -> Any:
            unread.discard(name)
            return vars(config)[name]

        return property(read, lambda config, value: vars(config).update({name: value}))

    def mark_used(config: Settings, role: Mapping[str, str]) -> None:
        unread.difference_update(name for name, why in reasons.items() if why == role["unread_if"])

    members = {
        **{name: watched(name) for name in reasons},
        "mark_used": mark_used,
        "__eq__": lambda config, other: isinstance(other, plain) and vars(config) == vars(other),
        "__reduce_ex__": lambda config, protocol: (object.__new__, (plain,), vars(config).copy()),
        "__dataclass_fields__": plain.__dataclass_fields__,
        "__module__": plain.__module__,
        "__qualname__": plain.__qualname__,
        "__slots__": (),
    }
    return type(plain.__name__, (plain,), members)
