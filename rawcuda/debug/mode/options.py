"""Debug mode's settings, and their form in RAWCUDA_DEBUG."""

from __future__ import annotations

from typing import NamedTuple

from rawcuda.errors import ArgumentError


class Options(NamedTuple):
    check_kernels: bool = True
    guard_pages: bool = False
    guard_alignment: int = 1
    quarantine_bytes: int = 256 << 20
    leak_report: bool = True
    trace: bool = False

    @classmethod
    def checked(cls, given: dict[str, object]) -> Options:
        for name, value in given.items():
            if name not in cls._fields:
                raise ArgumentError(f"debug mode has no option {name!r}; it has {', '.join(cls._fields)}")
            if not isinstance(value, int) or value < 0:
                raise ArgumentError(f"debug mode's {name} takes a flag or a whole number, got {value!r}")
        options = cls(**given)  # type: ignore[arg-type]
        if options.guard_alignment not in [2**power for power in range(10)]:
            raise ArgumentError(
                f"guard_alignment takes a power of two up to 512, got {options.guard_alignment}"
            )
        return options

    @classmethod
    def from_text(cls, text: str) -> Options:
        """`1`, or a list such as `guard_pages,quarantine_bytes=1000000`."""
        given: dict[str, object] = {}
        for word in text.replace(",", " ").split():
            name, has_value, value = word.partition("=")
            if word != "1":
                given[name] = int(value) if value.isdecimal() else value if has_value else 1
        try:
            return cls.checked(given)
        except ArgumentError as error:
            raise ArgumentError(f"RAWCUDA_DEBUG takes 0, 1 or options, but {error}") from None

    def as_text(self) -> str:
        changed = (
            f"{name}={int(value)}"
            for name, value in self._asdict().items()
            if value != self._field_defaults[name]
        )
        return ",".join(changed) or "1"
