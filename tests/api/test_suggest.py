import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import some_digits

import timm_hybrids as th
from timm_hybrids.training import picking


def test_without_labels_the_picks_cover_the_classes(digits):
    images, labels = some_digits(digits, 40, 40, 10, 10, 10)
    advice = th.suggest(images, count=np.int64(7))
    assert set(labels[advice.to_label]) == set(range(5)) and len(set(advice.to_label)) == 7
    assert not len(advice.to_check)


def test_a_rare_class_without_a_label_turns_up(digits):
    images, labels = some_digits(digits, 55, 55, 55, 55, 3)
    given = [int(label) if label < 4 and row % 55 < 3 else None for row, label in enumerate(labels)]
    assert 4 in labels[th.suggest(images, given, count=4).to_label]


def test_neither_a_labelled_image_nor_a_copy_is_picked(digits):
    images, labels = some_digits(digits, 6, 6)
    thrice = np.concatenate([images, images, (images * 0.97).astype(np.uint8)])
    given = [0, *[None] * 5, 1, *[None] * 29]
    assert sorted(th.suggest(thrice, given, count=30).to_label % 12) == [
        1,
        2,
        3,
        4,
        5,
        7,
        8,
        9,
        10,
        11,
    ]


def test_test_images_are_neither_picked_nor_checked(digits, tmp_path):
    images, labels = some_digits(digits, 10, 10)
    split = np.where(np.arange(20) % 2, "test", "train")
    np.savez(tmp_path / "d.npz", images=images, split=split)
    assert sorted(th.suggest(tmp_path / "d.npz", count=20).to_label) == list(range(0, 20, 2))
    labels[1] = 1
    np.savez(tmp_path / "d.npz", images=images, labels=labels, split=split)
    assert not len(th.suggest(tmp_path / "d.npz").to_check)


@pytest.mark.parametrize("names", [[0, 1, 2, 3], ["nought", "one", "two", "three"]])
def test_wrong_labels_come_with_the_likelier_class(digits, names):
    images, labels = some_digits(digits, 12, 12, 12, 12)
    given = [names[label] for label in labels]
    assert not len(th.suggest(images, given).to_check)
    given[3], given[40] = names[2], names[1]
    advice = th.suggest(images, given)
    assert dict(zip(advice.to_check.tolist(), advice.likelier, strict=True)) == {
        3: names[0],
        40: names[3],
    }
    assert not len(advice.to_label) and len(advice.sheet().axes) == 8


def test_a_mistyped_label_is_listed_and_a_rare_class_is_not(digits):
    images, labels = some_digits(digits, 12, 12, 12, 0, 1)
    given = [["nought", "one", "two", "three", "four"][label] for label in labels]
    given[3] = "nougth"
    advice = th.suggest(images, given, count=0)
    assert advice.to_check.tolist() == [3]
    assert advice.likelier == ["nought"]


def test_copies_do_not_vouch_for_a_wrong_label(digits):
    images, labels = some_digits(digits, 12, 12, 12)
    labels[0] = 1
    rows = [*range(36), 0, 0]
    assert set(th.suggest(images[rows], labels[rows]).to_check) == {0, 36, 37}


def test_labels_that_nothing_predicts_are_not_all_called_wrong():
    random = np.random.RandomState(0)
    assert (
        len(
            th.suggest(
                random.randint(256, size=(60, 24, 24), dtype=np.uint8), np.arange(60) % 4
            ).to_check
        )
        <= 3
    )


@pytest.mark.parametrize("labelled", [0, 30])
def test_a_rare_cluster_is_found_in_a_pool_too_large_to_weigh_whole(labelled, monkeypatch):
    monkeypatch.setattr(picking, "MOST_WEIGHED", 300)
    monkeypatch.setattr(picking, "FURTHEST", 50)
    clusters = torch.cat([torch.arange(20_000) % 5, torch.full((6,), 5)])
    vectors = F.normalize(
        torch.randn(6, 64)[clusters] + 0.6 * torch.randn(len(clusters), 64), dim=1
    )
    rows = picking.pick(
        vectors,
        pool=np.arange(labelled, len(clusters)),
        taken=np.arange(labelled),
        uncertainty=None,
        count=8,
        seed=0,
    )
    assert 5 in clusters[rows] and len(set(rows)) == 8


@pytest.mark.parametrize(
    ("count", "cause"), [(-1, "whole number"), (2.5, "whole number"), (10**6, "limit")]
)
def test_a_bad_count_is_refused(digits, count, cause):
    with pytest.raises(th.HybridsError, match=cause):
        th.suggest(digits[0], count=count)
