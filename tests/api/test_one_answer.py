"""The same images get the same answer by every way in, or a refusal."""

from contextlib import suppress

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image

import timm_hybrids as th

FOUNDATION = "hybrid_vit_micro_24"
LABELS = np.arange(12) % 3
# The type, black and white of each kind of image.
KINDS = {
    "bytes": (np.uint8, 0, 255),
    "dim bytes": (np.uint8, 0, 40),
    "pale bytes": (np.uint8, 170, 215),
    "masks": (np.uint8, 0, 1),
    "12 bits": (np.uint16, 0, 4095),
    "16 bits": (np.uint16, 0, 65535),
    "thermal": (np.uint16, 29000, 29400),
    "heights": (np.int16, -700, 900),
    "fractions": (np.float32, 0, 1),
    "faint fractions": (np.float64, 0.4, 0.45),
    "signed floats": (np.float32, -3, 5),
}


def draw(kind, random, count, size, channels=1):
    """Three smooth patterns in turn, with smooth noise, as N×H×W×C."""
    dtype, black, white = KINDS[kind]
    patterns = np.random.RandomState(0).randn(3, channels, 5, 5)[np.arange(count) % 3]
    coarse = torch.from_numpy(patterns + 0.4 * random.randn(*patterns.shape))
    smooth = torch.nn.functional.interpolate(coarse, size, mode="bicubic")
    values = black + (white - black) * (3 * smooth).sigmoid().permute(0, 2, 3, 1).numpy()
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def as_tiffs(folder, images, random):
    paths = []
    for number, image in enumerate(images):
        is_colour = image.shape[2] == 3
        is_planar = is_colour and random.rand() < 0.5
        paths.append(folder / f"{number}.tif")
        tifffile.imwrite(
            paths[-1],
            image.transpose(2, 0, 1) if is_planar else image.squeeze(),
            photometric="rgb" if is_colour else "minisblack",
            planarconfig="separate" if is_planar else None,
            byteorder=random.choice(["<", ">"]),
            compression=random.choice([None, "zlib", "lzw"]),
        )
    return paths


def pictures(images):
    return [Image.fromarray(image.squeeze()) for image in images]


def by_stock_timm(model, images):
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    with torch.no_grad():
        return model.eval()(torch.stack([transform(picture) for picture in pictures(images)]))


def reopened(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True)


def with_glints(images):
    """Some pixels far beyond the levels of dim or pale images."""
    images = images.copy()
    images[:, 3:6, 3:6] = 255
    images[:, 9:11, 9:11] = 0
    return images


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))
def test_arrays_files_folders_estimators_and_timm_agree(seed, kind, tmp_path):
    random = np.random.RandomState(seed)
    size = tuple(random.randint(14, 24, 2).tolist())
    channels = random.choice([1, 3])
    training = draw(kind, random, 12, size, channels)
    other_size = tuple(random.randint(14, 40, 2).tolist())
    new = draw(kind, random, 4, other_size, channels)
    if new.dtype == np.uint8:
        new = with_glints(new)

    model = th.fit(training, LABELS, backbones=[FOUNDATION]).model
    expected = th.predict(model, new).probabilities
    files = as_tiffs(tmp_path, training, random)
    estimator = th.ImageClassifier(backbones=[FOUNDATION]).fit(files, LABELS)
    folder = estimator.result_.save(tmp_path / "model")
    answers = {
        "estimator": estimator.predict_proba(new),
        "files": th.predict(model, as_tiffs(tmp_path, new, random)).probabilities,
        "folder": th.predict(folder, new).probabilities,
    }
    if new.dtype == np.uint8:
        answers["timm"] = by_stock_timm(reopened(folder), new).softmax(1).numpy()
        answers["timm, live"] = by_stock_timm(model, new).softmax(1).numpy()
    for way, answer in answers.items():
        assert answer == pytest.approx(expected, abs=1e-3), way

    # The same pictures as programs convert them. An answer must then be the same one.
    top = np.iinfo(new.dtype).max if new.dtype.kind == "u" else 1
    for converted in (new.astype(np.float64), new / top):
        with suppress(th.HybridsError):
            assert th.predict(model, converted).probabilities == pytest.approx(expected, abs=1e-3)
        with suppress(th.HybridsError):
            assert estimator.predict_proba(converted) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", list(KINDS))
def test_the_embedder_reads_arrays_and_files_alike(kind, tmp_path):
    random = np.random.RandomState(0)
    images = draw(kind, random, 6, (24, 24))
    files = as_tiffs(tmp_path, images, random)
    vectors = th.ImageEmbedder().fit(images).transform(files)
    assert vectors == pytest.approx(th.ImageEmbedder().fit(files).transform(images), abs=1e-4)
    distances = np.linalg.norm(vectors[:3, None] - vectors[3:], axis=2)
    assert distances.argmin(1).tolist() == [0, 1, 2]


def test_stock_timm_gives_a_dim_detector_s_novelty(tmp_path):
    random = np.random.RandomState(0)
    good = draw("dim bytes", random, 60, (24, 32))[::3]
    th.fit(good, method="one-class", backbones=[FOUNDATION], out=tmp_path / "model")
    new = with_glints(draw("dim bytes", random, 3, (30, 36)))
    new[2] = 250  # A detector scores what a classifier would refuse.
    found = th.predict(tmp_path / "model", new)
    stock = by_stock_timm(reopened(tmp_path / "model"), new)[:, 0].numpy()
    assert stock == pytest.approx(found.novelty, rel=1e-3) and found.unfamiliar[:2].all()


@pytest.mark.parametrize(
    ("options", "channels"),
    [
        ({"backbones": [FOUNDATION]}, 1),
        ({"model": "plain_cnn_24", "pretrained": False, "epochs": 2}, 1),
        ({"model": "test_resnet", "pretrained": False, "epochs": 2, "img_size": 32}, 3),
    ],
    ids=["head", "one of ours", "one of timm's"],
)
def test_timm_and_transformers_agree_on_dim_images_of_any_shape(options, channels, tmp_path):
    transformers = pytest.importorskip("transformers")
    random = np.random.RandomState(0)
    training = draw("dim bytes", random, 24, (20, 28), channels)
    folder = th.fit(training, np.arange(24) % 3, **options).save(tmp_path / "model")
    new = with_glints(draw("dim bytes", random, 3, (40, 26), channels))
    expected = th.predict(folder, new).probabilities
    stock = by_stock_timm(reopened(folder), new).softmax(1).numpy()
    assert stock == pytest.approx(expected, abs=1e-4)
    pipeline = transformers.pipeline("image-classification", model=str(folder), device="cpu")
    for guesses, row in zip(pipeline(pictures(new)), expected, strict=True):
        scores = {guess["label"]: guess["score"] for guess in guesses}
        assert [scores[label] for label in "012"] == pytest.approx(row, abs=1e-4)


def test_one_colour_frame_is_one_image():
    frames = draw("bytes", np.random.RandomState(0), 12, (20, 24), 3)
    estimator = th.ImageClassifier(max_parameters=30_000).fit(frames, LABELS)
    expected = estimator.predict_proba(frames[:1])
    assert estimator.predict_proba(frames[0]) == pytest.approx(expected)
    found = th.predict(estimator.result_.model, frames[0])
    assert found.probabilities == pytest.approx(expected, abs=1e-6)
