import numpy as np
import pytest
from sklearn import metrics

from timm_hybrids.inference.scores import ClassScores, score


def test_scores_are_scikit_learns():
    random = np.random.RandomState(0)
    targets = random.choice(4, 200, p=[0.7, 0.2, 0.05, 0.05])
    predicted = np.where(random.rand(200) < 0.6, targets, random.randint(4, size=200))
    scores = score(targets, predicted, "abcde")
    assert scores.accuracy == metrics.accuracy_score(targets, predicted)
    assert scores.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(targets, predicted)
    )
    assert (scores.images, scores.majority_accuracy) == (200, np.mean(targets == 0))
    precision, recall, _, images = metrics.precision_recall_fscore_support(targets, predicted)
    assert list(scores.per_class.values()) == [
        *map(ClassScores, recall, precision, images),
        ClassScores(None, None, 0),
    ]


@pytest.mark.parametrize(
    ("counts", "recalls"),
    [
        ([5] * 26, [0.94] * 26),
        ([5] * 26, [1.0] * 20 + [0.7] * 6),
        ([1] * 100, [0.5] * 100),
        ([2] * 3, [0.9] * 3),
        ([297, 3], [1.0, 0.6]),
        ([297, 3], [0.99, 0.05]),
        ([200] * 9 + [3], [1.0] * 9 + [0.5]),
        ([20, 20], [0.0, 1.0]),
        (list(range(1, 41)), [0.8] * 40),
        ([50] * 4, [0.995] * 4),
    ],
)
def test_the_interval_covers(counts, recalls):
    random, targets = np.random.RandomState(0), np.repeat(np.arange(len(counts)), counts)
    held, names = [], list(map(str, range(len(counts))))
    for _ in range(300):
        right = random.rand(len(targets)) < np.array(recalls)[targets]
        low, high = score(
            targets, np.where(right, targets, (targets + 1) % len(counts)), names
        ).interval
        held.append(0 <= low <= np.mean(recalls) <= high <= 1 and low < high)
    assert np.mean(held) >= 0.94


def test_the_interval_is_no_wider_than_it_must_be():
    targets = np.arange(2000) % 10
    low, high = score(
        targets, np.where(np.arange(2000) < 1800, targets, (targets + 1) % 10), "abcdefghij"
    ).interval
    assert high - low == pytest.approx(2 * 1.96 * (0.9 * 0.1 / 2000) ** 0.5, rel=0.05)


@pytest.mark.parametrize("wrong", [0, 4])
def test_copies_in_a_group_count_once(wrong):
    targets = np.arange(20) % 2
    predicted = np.where(np.arange(20) < wrong, 1 - targets, targets)
    copied = score(targets.repeat(10), predicted.repeat(10), "ab", np.arange(20).repeat(10))
    assert copied.interval == pytest.approx(score(targets, predicted, "ab").interval, abs=0.03)


def test_guessing_and_rare_classes_are_named():
    targets = np.repeat([0, 1], [297, 3])
    guessing = score(targets, np.zeros(300, int), ("good", "faulty"))
    assert (guessing.accuracy, guessing.balanced_accuracy, *guessing.details()) == (
        0.99,
        0.5,
        "lowest recall: faulty 0% of 3",
    )
    no_better, too_few = guessing.cautions("test")
    assert "not clearly better" in no_better and "faulty (3)" in too_few
    assert not score(np.arange(20) % 2, np.arange(20) % 2, "ab").cautions("test")
