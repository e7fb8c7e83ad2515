"""Small folders, and sessions without a learning process."""

import numpy as np
from PIL import Image

from timm_hybrids.data.reader import as_dataset
from timm_hybrids.page.options import LabelOptions
from timm_hybrids.page.session import Session

KINDS = ("across", "down")


def write_stripes(root, count=20, name="{row:02d}.png"):
    """Tiny grey images, whose stripes run across in even rows and down in odd ones."""
    random = np.random.RandomState(0)
    for row in range(count):
        stripes = np.tile(random.randint(0, 200, (16, 1)), 16) + random.randint(0, 50, (16, 16))
        path = root / name.format(row=row, kind=KINDS[row % 2])
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(stripes.T if row % 2 else stripes)).save(path)
    return root


def open_session(root, *classes):
    session = Session(LabelOptions(source=str(root)), ask_learner=lambda request: None)
    for name in classes:
        session.add_class(name)
    return session


def give(session, labels):
    session.refresh()
    return session.label(labels, seen={row: session.labels[row] for row in labels})


def on_disk(root):
    """The labels that fit would read, by row."""
    return {row: label for row, label in enumerate(as_dataset(root).labels) if label}
