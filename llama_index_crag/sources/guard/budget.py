"""A daily limit on searches and credits."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass

from llama_index_crag.errors import SearchError
from llama_index_crag.stores.base import Store, StoreError, digest
from llama_index_crag.stores.settings import check_count

_DAY = 86_400
_PARTS = 1000
"""Counts are kept in thousandths, as a search may cost part of a credit."""


class BlockedError(SearchError):
    """A search was not made. `by` is "budget" or "breaker"."""

    def __init__(self, message: str = "", by: str = "budget") -> None:
        super().__init__(message)
        self.by = by


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What a source may spend in one UTC day, overall and for each tenant. Requests without a tenant count as one."""

    # The tenant's come first, so that a tenant who is denied never holds a part of the overall budget.
    tenant_searches: int | None = None
    tenant_credits: int | None = None
    searches: int | None = None
    credits: int | None = None

    def __post_init__(self) -> None:
        if not self._limits():
            raise ValueError("A Budget needs a limit, such as Budget(searches=1000) or Budget(tenant_credits=50).")
        for name, limit in self._limits().items():
            check_count(name, limit, 0)

    def reserve(self, store: Store, source: str, tenant: str | None, cost: float, now: float) -> int:
        """Take one search from every limit, or from none. Returns how many more the tightest allows."""
        taken: list[tuple[str, int]] = []
        left = []
        try:
            for name, limit in self._limits().items():
                key = f"budget:v1:{int(now // _DAY)}:{name}:{digest(source, tenant if 'tenant' in name else None)}"
                amount = math.ceil(round(cost * _PARTS, 6)) if "credits" in name else _PARTS
                spent = store.increment(key, amount, 2 * _DAY, limit * _PARTS)
                if spent is None:
                    raise BlockedError(
                        f"The daily budget of {source} is spent: Budget({name}={limit}). It renews at midnight UTC."
                    )
                taken.append((key, amount))
                left.append((limit * _PARTS - spent) // (amount or _PARTS))
        except (BlockedError, StoreError):
            with suppress(StoreError):
                for key, amount in taken:
                    store.increment(key, -amount, 2 * _DAY)
            raise
        return min(left)

    def __repr__(self) -> str:
        return f"Budget({', '.join(f'{name}={limit}' for name, limit in self._limits().items())})"

    def _limits(self) -> dict[str, int]:
        return {name: limit for name, limit in asdict(self).items() if limit is not None}
