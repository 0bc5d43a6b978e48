"""Debug mode's options, and how RAWCUDA_DEBUG spells them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rawcuda.errors import ArgumentError

# The option `all` stands for these.
_EXTRA_CHECKS = ("exact_views", "races", "uninitialized")


class Options(NamedTuple):
    """The options of one `Debugger`. `rawcuda.debug.enable` says what each one means."""

    check_kernels: bool = True
    exact_views: bool = False
    races: bool = False
    uninitialized: bool = False
    guard_pages: bool = False
    guard_alignment: int = 1
    quarantine_bytes: int = 256 << 20
    launch_wait_ms: int = 5000
    leak_report: bool = True
    trace: bool = False
    cupti: bool = True

    @classmethod
    def checked(cls, given: Mapping[str, object]) -> Options:
        """Return the options that a user gave by name. Raises ArgumentError for a bad name or value."""
        for name, value in given.items():
            if name not in (*cls._fields, "all"):
                raise ArgumentError(
                    f"debug mode has no option {name!r}; it has {', '.join(cls._fields)} and all"
                )
            if not isinstance(value, int) or value < 0:
                raise ArgumentError(f"debug mode's {name} takes a flag or a whole number, got {value!r}")
        values = {**dict.fromkeys(_EXTRA_CHECKS, bool(given.get("all"))), **given}
        values.pop("all", None)
        options = cls(**values)  # type: ignore[arg-type]
        if options.guard_alignment not in [2**power for power in range(10)]:
            raise ArgumentError(
                f"guard_alignment takes a power of two up to 512, got {options.guard_alignment}"
            )
        return options

    @classmethod
    def from_text(cls, text: str, source: str = "RAWCUDA_DEBUG") -> Options:
        """Read `1`, or a list such as `races,quarantine_bytes=1000`. `source` names the text in errors."""
        given: dict[str, object] = {}
        for word in text.replace(",", " ").split():
            name, has_value, value = word.partition("=")
            if word not in ("0", "1"):
                given[name] = int(value) if value.isdecimal() else value if has_value else 1
        try:
            return cls.checked(given)
        except ArgumentError as error:
            raise ArgumentError(f"{source} takes 0, 1 or options, but {error}") from None

    def as_text(self) -> str:
        """Return the value of RAWCUDA_DEBUG that gives these options."""
        changed = (
            f"{name}={int(value)}"
            for name, value in self._asdict().items()
            if value != self._field_defaults[name]
        )
        return ",".join(changed) or "1"
