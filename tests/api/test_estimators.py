import json
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
from helpers import large
from PIL import Image
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import timm_hybrids as th

X, Y = (part[:90] for part in load_digits(n_class=3, return_X_y=True))


# scikit-learn's checks make tables of a few columns, which are read here as images one pixel high.
# They fit some ninety times, hence the small models.
@parametrize_with_checks(
    [
        th.ImageClassifier(image_shape=(1, -1)),
        th.ImageClassifier(
            "plain_cnn_24", pretrained=False, epochs=6, lr=0.01, image_shape=(1, -1)
        ),
        th.ImageEmbedder(image_shape=(1, -1)),
    ],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "A weight and a repeated image give other splits and batches."
    },
)
def test_scikit_learns_checks(estimator, check):
    is_default_head = isinstance(estimator, th.ImageClassifier) and estimator.model is None
    if is_default_head and getattr(check, "keywords", {}).get("readonly_memmap"):
        pytest.skip("The other estimators show that X may be read-only, and these fits are long.")
    check(estimator)


@pytest.mark.parametrize("names", [[10, -1, 2], ["b", "NA", "B"], [2.0, 1.0, 10.0]], ids=str)
def test_classes_are_scikit_learns_and_the_saved_model_keeps_them(names, tmp_path):
    y = np.array(names)[Y]
    fitted = pickle.loads(
        pickle.dumps(th.ImageClassifier(max_parameters=100_000).fit(X[:30], y[:30]))
    )
    assert fitted.classes_.tolist() == sorted(names) and fitted.predict(X[30:]).dtype == y.dtype
    assert fitted.score(X[30:], y[30:]) > 0.9
    fitted.result_.save(tmp_path / "model")
    saved = th.predict(tmp_path / "model", X[30:].reshape(-1, 8, 8)).labels
    assert list(map(str, saved)) == list(map(str, fitted.predict(X[30:])))


def test_every_form_and_scale_gives_the_same_embedding():
    images = (X[:6] * 255 / 16).round().astype(np.uint8).reshape(-1, 8, 8)
    rows = images.reshape(6, -1)
    forms = [
        X[:6],
        rows,
        rows / 255,
        pd.DataFrame(rows.astype(float), columns=[f"pixel{index}" for index in range(64)]),
        images,
        pd.Series([Image.fromarray(image) for image in images]),
    ]
    expected = th.embed("hybrid_vit_micro_24", images)
    for form, white in zip(forms, (16, 255, 1, 255, 255, 255), strict=True):
        embedder = th.ImageEmbedder()
        assert (
            np.allclose(embedder.fit_transform(form), expected, atol=1e-5)
            and embedder.white_ == white
        )
    assert len(embedder.get_feature_names_out()) == expected.shape[1]


def test_white_is_kept_from_fit_and_another_scale_is_refused():
    embedder = th.ImageEmbedder().fit(X)
    assert np.array_equal(
        embedder.transform(X[:2] / 4), th.ImageEmbedder(white=64).fit_transform(X[:2])
    )
    with pytest.raises(th.HybridsError, match="far outside.*0 to 16"):
        embedder.transform(X[:2] * 15 + 30)
    with pytest.raises(th.HybridsError, match="ambiguous"):
        embedder.transform(X[:2] / 16)
    with pytest.raises(th.HybridsError, match="63 feature.*image_shape"):
        th.ImageEmbedder().fit(X[:, 1:])


@pytest.mark.parametrize("white", [16, 4000])
def test_a_dark_image_is_read_on_the_same_scale_as_the_others(white):
    images = X[:12] * (white / 16)
    images[0] /= 1.5 * white
    fitted = th.ImageClassifier(max_parameters=30_000, white=white).fit(images, Y[:12])
    assert fitted.white_ == white and fitted.score(images[1:], Y[1:12]) == 1
    assert fitted.predict_proba(images[:1]) == pytest.approx(
        fitted.predict_proba(images)[:1], abs=1e-5
    )


def test_a_narrow_band_keeps_its_levels_in_the_saved_model(tmp_path):
    frames = (30_000 + 10 * X).astype(np.uint16).reshape(-1, 8, 8)
    fitted = th.ImageClassifier(max_parameters=30_000).fit(frames[:15], Y[:15])
    saved = th.predict(fitted.result_.save(tmp_path / "out"), frames)
    assert fitted.score(frames, Y) > 0.85 and np.array_equal(saved.labels, fitted.predict(frames))


@pytest.mark.parametrize(
    "estimator",
    [th.ImageClassifier(max_parameters=30_000), th.ImageClassifier("plain_cnn_24", epochs=20)],
    ids=str,
)
def test_sample_weight_settles_labels_that_disagree(estimator):
    images, y = X[Y < 2][:20], Y[Y < 2][:20]
    for weights, wanted in (([1, 0.02], y), ([0.02, 1], 1 - y)):
        estimator.fit(
            np.tile(images, (2, 1)), np.r_[y, 1 - y], sample_weight=np.repeat(weights, 20)
        )
        assert estimator.score(images, wanted) > 0.9


@pytest.mark.parametrize("jobs", [1, large(2)])
def test_cross_validation(jobs):
    classifier = th.ImageClassifier(max_parameters=100_000)
    assert cross_val_score(classifier, X, Y, cv=2, n_jobs=jobs).min() > 0.85


def test_a_search_over_a_pipeline():
    pipeline = make_pipeline(th.ImageEmbedder(), RidgeClassifier())
    search = GridSearchCV(pipeline, {"imageembedder__white": [10_000, 16]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"imageembedder__white": 16} and search.best_score_ > 0.85


def test_a_live_model_is_cloned_and_left_as_it_was():
    model = timm.create_model("ceit_nano_24", pretrained=True)
    before = th.contract(model)
    fitted = clone(th.ImageClassifier(model, epochs=1)).fit(X, Y)
    assert (
        fitted.predict_proba(X[:2]).shape == (2, 3)
        and th.contract(model) == before
        and model.training
    )


def test_a_pickle_names_no_private_class():
    for estimator in (th.ImageClassifier(max_parameters=30_000), th.ImageEmbedder("ceit_nano_24")):
        words = [
            word for _, word, _ in pickletools.genops(pickle.dumps(estimator.fit(X[:6], Y[:6])))
        ]
        modules = {
            word for word in words if isinstance(word, str) and word.startswith("timm_hybrids.")
        }
        assert modules == {"timm_hybrids.estimators"}


def test_the_pickles_of_release_0_2_predict_as_before(tmp_path):
    folder, images = (
        Path(__file__).parents[1] / "fixtures/pickles_0.2.0",
        X[18:24].reshape(6, 8, 8).astype(np.uint8),
    )
    expected = {
        name: np.array(own)
        for name, own in json.loads((folder / "expected.json").read_bytes()).items()
    }
    old = [
        pickle.loads((folder / f"{name}.pickle").read_bytes())
        for name in ("classifier", "embedder")
    ]
    for classifier, embedder in (old, pickle.loads(pickle.dumps(old))):
        assert classifier.predict_proba(images) == pytest.approx(
            expected["probabilities"], abs=1e-4
        )
        assert embedder.transform(images[:2])[:, :8] == pytest.approx(
            expected["embeddings"], abs=1e-4
        )
    saved = th.predict(old[0].result_.save(tmp_path / "out"), images / 16)
    assert saved.probabilities == pytest.approx(expected["probabilities"], abs=1e-4)
    assert clone(old[0]).fit(X[:6], Y[:6]).score(X[:6], Y[:6]) == 1


def test_the_pickles_of_release_0_3_predict_as_before():
    folder = Path(__file__).parents[1] / "fixtures/pickles_0.3.0"
    expected = json.loads((folder / "expected.json").read_bytes())
    rows = X[18:24].astype(np.uint8)
    old = [
        pickle.loads((folder / f"{name}.pickle").read_bytes())
        for name in ("classifier", "embedder")
    ]
    for classifier, embedder in (old, pickle.loads(pickle.dumps(old))):
        probabilities = classifier.predict_proba(rows)
        assert probabilities == pytest.approx(np.array(expected["probabilities"]), abs=1e-4)
        vectors = embedder.transform(rows[:2])[:, :8]
        assert vectors == pytest.approx(np.array(expected["embeddings"]), abs=1e-4)
    assert old[0].result_.scores["cross-validation"].images == 18


def test_one_square_image_is_not_read_as_flat_rows():
    images = np.random.RandomState(0).randint(0, 256, (3, 36, 36), np.uint8)
    for training in (images, list(map(Image.fromarray, images))):
        embedder = th.ImageEmbedder().fit(training)
        assert np.array_equal(embedder.transform(images.reshape(3, -1)), embedder.transform(images))
        with pytest.raises(th.HybridsError, match="one image or flat rows"):
            embedder.transform(images[0])


@pytest.mark.filterwarnings("error:.*feature names")
def test_named_columns_are_put_in_the_order_of_the_pixels():
    table = pd.DataFrame(X[:9]).add_prefix("pixel").sort_index(axis=1)
    fitted = th.ImageClassifier(max_parameters=30_000).fit(table, Y[:9])
    images = X[:9].reshape(-1, 8, 8)
    assert fitted.predict_proba(table) == pytest.approx(fitted.predict_proba(images))


def test_white_is_used_for_pictures_too():
    images = X[:3].reshape(-1, 8, 8).astype(np.uint8)
    vectors = th.ImageEmbedder(white=32).fit_transform(list(map(Image.fromarray, images)))
    assert np.array_equal(vectors, th.ImageEmbedder(white=32).fit_transform(images))
    assert not np.allclose(vectors, th.ImageEmbedder().fit_transform(images), atol=1e-3)


def test_an_option_that_cannot_be_used_is_refused():
    images = X[:9].reshape(-1, 8, 8)
    model = th.fit(images, Y[:9], max_parameters=30_000).model
    for estimator, text in (
        (th.ImageEmbedder(model, white=32), "its own black and white"),
        (th.ImageEmbedder(white=float("nan")), "above 0"),
        (th.ImageEmbedder(image_shape=(4, 16)), "is for flat rows"),
        (th.ImageClassifier(method="one-class"), "two classes"),
    ):
        with pytest.raises(th.HybridsError, match=text):
            estimator.fit(images, Y[:9])
