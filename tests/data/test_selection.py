from dataclasses import replace

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from medlib.data.ids import scramble
from medlib.data.selection import Listed, Shuffle, percent_of
from tests.helpers import grid_rows, manifest_of

MANIFEST = manifest_of(
    grid_rows(train=9, sizes={("cyst", "axial"): (0, 1), ("mass", "axial"): (1, 0)})
)
quotas = arrays(np.int64, (3, 2), elements=st.integers(0, 12))
seeds = st.integers(0, 2**32 - 1)


def take(quota, seed):
    return Shuffle(MANIFEST, "train", seed).take(quota)


@given(quotas, seeds)
def test_each_cell_gives_its_quota_or_all_that_it_has(quota, seed):
    rows = MANIFEST.rows.loc[take(quota, seed).indices()]

    assert set(rows.split) <= {"train"}
    counts = rows.groupby(["label", "domain"], observed=False).size().unstack()
    np.testing.assert_array_equal(counts, np.minimum(quota, [[0, 9], [1, 9], [9, 9]]))


@given(quotas, quotas, seeds)
def test_smaller_quotas_nest_inside_larger_ones(one, other, seed):
    both = set(take(np.minimum(one, other), seed).indices())

    assert both == set(take(one, seed).indices()) & set(take(other, seed).indices())


@given(quotas, seeds, st.integers(0, 5), st.integers(0, 1))
def test_digests_are_equal_exactly_when_the_rows_are(quota, seed, cell, extra):
    changed = quota.copy()
    changed.flat[cell] += extra
    one = take(quota, seed)
    assert one.digest == Listed(MANIFEST, one.indices()).digest
    for other in take(changed, seed), take(quota, seed + 1), take(quota * 0 + 99, 0):
        assert (one.digest == other.digest) == np.array_equal(one.indices(), other.indices())


def test_every_image_is_as_likely_to_be_sampled():
    quota = np.array([[0, 3], [0, 0], [0, 0]])
    picks = pd.Series(np.concatenate([take(quota, seed).indices() for seed in range(600)]))

    assert picks.nunique() == 9
    assert picks.value_counts().between(160, 240).all()


def test_half_of_95_is_48_as_in_the_paper():
    assert percent_of(np.array([600, 95]), 50).tolist() == [300, 48]


def test_scramble_is_splitmix64():
    assert scramble(np.array([0])).tolist() == [0xE220A8397B1DCDAF]


def test_facts_count_several_labels_by_class():
    rows = pd.DataFrame({"label": ["a|b", "b", "?a|c"], "domain": list("xxy"), "split": "train"})
    facts = replace(manifest_of(rows), multi_label=True).facts()

    assert facts["counts"]["train"] == [[1, 0], [2, 0], [0, 1]]
