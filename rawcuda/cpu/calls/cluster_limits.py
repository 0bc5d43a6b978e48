"""The rules for the size of a kernel's clusters."""

from __future__ import annotations

import math
import operator

from rawcuda import raw
from rawcuda.cpu.status import require
from rawcuda.ptx import Function

_MAX_PORTABLE_SIZE, _MAX_SIZE = 8, 16
_AXES = range(raw.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, raw.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH + 1)
_MUST_BE_SET = raw.CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET
_NON_PORTABLE = raw.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
_POLICY = raw.CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE


class ClusterLimits:
    """What a kernel's directives and its `attributes` require of its clusters."""

    def __init__(self, kernel: Function) -> None:
        directives = kernel.directives
        self._is_fixed = "reqnctapercluster" in directives
        self._declared_limit = directives.get("maxclusterrank", (math.inf,))[0]
        lengths = (*directives["reqnctapercluster"], 1, 1) if self._is_fixed else (0, 0, 0)
        self.attributes = dict(zip(_AXES, lengths, strict=False))
        self.attributes |= {_MUST_BE_SET: int("explicitcluster" in directives), _NON_PORTABLE: 0, _POLICY: 0}

    @property
    def max_size(self) -> int:
        """The most blocks that the device puts in one cluster."""
        return _MAX_SIZE if self.attributes[_NON_PORTABLE] else _MAX_PORTABLE_SIZE

    def set_attribute(self, attribute: int, value: int) -> None:
        require(attribute != _MUST_BE_SET, "the attribute is read-only")
        if attribute in _AXES:
            require(not self._is_fixed, "the kernel was compiled with a cluster size")
            require(value >= 0, f"the length of a cluster cannot be negative, got {value}")
        require(attribute != _POLICY or value in range(3), f"there is no scheduling policy {value}")
        self.attributes[attribute] = int(value != 0) if attribute == _NON_PORTABLE else value

    def resolve(self, asked: tuple[int, ...] | None, grid: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return the cluster of a launch that asks for one or not. Raises StatusError if that breaks a rule.

        A cluster above 16 blocks can pass, because an occupancy query answers that none of them fit.
        """
        required = tuple(self.attributes[axis] for axis in _AXES)
        cluster = asked if asked and any(asked) else required
        if not any(cluster):
            _require(not self.attributes[_MUST_BE_SET], "the kernel must be launched with a cluster size")
            return None
        matches = all(length in (0, own) for length, own in zip(required, cluster, strict=True))
        _require(matches, f"the kernel requires a cluster of {required}, got {cluster}")
        divides = all(cluster) and not any(map(operator.mod, grid, cluster))
        _require(divides, f"the grid {grid} is no whole number of clusters of {cluster}")
        self._require_at_most(cluster, self._declared_limit)
        if not self.attributes[_NON_PORTABLE]:
            self.require_fit(cluster)
        return cluster

    def require_fit(self, cluster: tuple[int, ...]) -> None:
        self._require_at_most(cluster, self.max_size)

    def _require_at_most(self, cluster: tuple[int, ...], limit: float) -> None:
        _require(
            math.prod(cluster) <= limit, f"a cluster of this kernel may have {limit} blocks, got {cluster}"
        )


def _require(condition: bool, reason: str) -> None:
    require(condition, reason, raw.CUDA_ERROR_INVALID_CLUSTER_SIZE)
