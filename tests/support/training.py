"""What the training tests of all frameworks share: the batches, and a vocabulary refresh."""

import dataclasses

import numpy as np

STEPS_BEFORE, STEPS_AFTER = 3, 4


@dataclasses.dataclass(frozen=True)
class Refresh:
    """A new vocabulary for one table: shuffled, with some tokens dropped and more added."""

    table: str
    old_rows: int
    dropped: int = 10
    added: int = 25

    @property
    def new_rows(self):
        return self.old_rows - self.dropped + self.added

    @property
    def tokens(self):
        """Those of the new vocabulary, in order. An old token is its old id."""
        tokens = np.arange(self.dropped, self.old_rows + self.added)
        return np.random.default_rng(1).permutation(tokens)

    def files(self, folder):
        """Returns the value for `vocab=`."""
        old, new = folder / "old.txt", folder / "new.txt"
        old.write_text("".join(f"token{token}\n" for token in range(self.old_rows)))
        new.write_text("".join(f"token{token}\n" for token in self.tokens))
        return {self.table: (old, new)}

    def translate(self, ids):
        """Returns a batch's ids in the new vocabulary."""
        new_ids = np.argsort(self.tokens)
        return ids | {self.table: new_ids[ids[self.table] - self.dropped]}


def batches(shapes, samples, first, count):
    """Yields the ids by table, two for each sample, and the labels. No refresh drops these ids."""
    for step in range(first, first + count):
        rng = np.random.default_rng(step)
        ids = {
            name: rng.integers(Refresh.dropped, shapes[name][0], (samples, 2), np.int32)
            for name in sorted(shapes)
        }
        yield ids, rng.normal(size=samples).astype(np.float32)


def assert_same_losses(found, expected):
    """Another topology adds the same numbers in another order, so the last digit may differ."""
    np.testing.assert_allclose(found, expected, rtol=2e-5)


def assert_other_losses(found, expected):
    assert not np.allclose(found, expected, rtol=1e-3)
