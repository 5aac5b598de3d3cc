"""What a transform is, and how it is applied to a table."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from stoker.core.arrays import Hashes, Ints
from stoker.core.seeds import EpochSeed
from stoker.source.column import Column
from stoker.source.keys import keys_of, with_own_keys
from stoker.source.table import Table
from stoker.source.traits import Reads, Traits, Varies


@dataclass(frozen=True, eq=False)
class Scope:
    """Where a transform is applied: to stream `name` of `table`, in the epoch of `draw`."""

    table: Table
    name: str
    draw: EpochSeed

    def keys(self, records: Ints | None = None) -> Hashes:
        """Return a random key for these records, or all. It depends on seed, epoch, id and this step."""
        return keys_of(self.table, self.draw.key("transform", self.name, self.table.steps), records)


class Transform(ABC):
    """A built-in transform. It declares its output's shape, type and lengths, so that plans can count them."""

    @property
    def random(self) -> bool:
        """Whether its output depends on the seed or the epoch. What comes after such a one is never cached."""
        return True

    @property
    def random_lengths(self) -> bool:
        """Whether its lengths do. If `scope.draw.bounding`, it must then give the longest that it ever can."""
        return False

    @property
    def reads(self) -> Reads:
        """The files that it reads, and `traits_of` the sources that it does."""
        return None

    def traits(self) -> Traits:
        varies = Varies.VALUES if self.random else Varies.NOTHING
        return Traits.of(self.reads, varies=varies | Varies.LENGTHS if self.random_lengths else varies)

    @abstractmethod
    def wrap(self, column: Column, scope: Scope) -> Column:
        """Return the transformed column, or raise if `column` does not suit. This runs for every epoch."""


def transformed(name: str, transform: Transform, table: Table, draw: EpochSeed) -> Table:
    if transform.random:
        table = with_own_keys(table, draw)
    column = transform.wrap(table.column(name), Scope(table, name, draw))
    return replace(table, columns={**table.columns, name: column}, steps=table.steps + 1)
