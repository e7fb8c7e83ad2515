"""Copies share a number, and distinct images do not."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from timm_hybrids.data.reader import as_dataset
from timm_hybrids.features.copies import STEP, copy_numbers, copy_radius, sketch, with_groups

PHOTO = load_sample_images().images[0]
SCENES = np.stack(
    [
        PHOTO[top : top + 32, left : left + 32]
        for top in (220, 280, 340)
        for left in range(40, 360, 40)
    ]
)


def numbers(images, classes=None):
    """For N×H×W×C bytes."""
    sketches = sketch(torch.from_numpy(np.ascontiguousarray(images)).permute(0, 3, 1, 2))
    return copy_numbers(sketches, copy_radius(sketches, classes)).tolist()


def exact(image, random):
    return image


def next_frame(image, random):
    return (image + random.normal(0, image.std() / 10, image.shape)).clip(0, 255).astype(np.uint8)


def saved_again(image, random):
    Image.fromarray(image.squeeze()).save(
        file := io.BytesIO(), "jpeg", quality=int(random.randint(75, 95))
    )
    return np.atleast_3d(Image.open(file))


def other_brightness(image, random):
    return (image * random.uniform(0.9, 1.1) + random.uniform(-8, 8)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("copy", [exact, next_frame, saved_again, other_brightness])
def test_copies_share_a_number_with_their_scene_alone(copy, channels):
    random, scenes = np.random.RandomState(0), SCENES[..., :channels]
    images = np.concatenate(
        [scenes, *([copy(scene, random) for scene in scenes] for _ in range(2))]
    )
    assert numbers(images) == list(range(len(SCENES))) * 3


def test_distinct_images_that_look_alike_are_not_merged(digits):
    images, labels = digits[0][..., None], digits[1]
    assert len(set(numbers(images, labels))) >= 0.99 * len(images)
    assert len(set(numbers(zeros := images[labels == 0]))) == len(zeros)


def test_a_copy_is_found_in_a_later_batch():
    images = np.random.RandomState(0).randint(0, 256, (STEP + 10, 16, 16, 1), np.uint8)
    images[-1] = images[3]
    assert numbers(images) == [*range(STEP + 9), 3]


def test_a_copy_joins_two_groups_but_a_commonplace_image_does_not():
    data, rows = as_dataset(SCENES[:8], groups=list("aabbccdd")), np.arange(8)
    assert with_groups(np.array([0, 1, 1, 2, 3, 4, 5, 6]), data, rows).tolist() == [
        0,
        0,
        0,
        0,
        1,
        1,
        2,
        2,
    ]
    assert with_groups(np.array([0, 1, 0, 2, 0, 3, 0, 4]), data, rows).tolist() == [
        0,
        0,
        1,
        1,
        2,
        2,
        3,
        3,
    ]
