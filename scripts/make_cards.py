"""Rewrites MODEL_CARDS/ from the weight records."""

from pathlib import Path

from timm_hybrids.contracts import Contract
from timm_hybrids.hub.cards import card
from timm_hybrids.hub.resolve import contract
from timm_hybrids.models import ARCHITECTURES
from timm_hybrids.weights.registry import records_of

FOLDER = Path(__file__).parent.parent / "MODEL_CARDS"


def sample_pictures(tag: str | None) -> list[str]:
    """What a tag was trained on, if the manual has a picture named after it."""
    picture = f"docs/images/{tag}.png"
    return [f"../{picture}"] if (FOLDER.parent / picture).is_file() else []


def contracts_of(architecture: str) -> list[Contract]:
    """One for each set of weights, or else that of the bare architecture."""
    contracts = [record.contract for record in records_of(architecture)]
    return contracts or [contract(architecture)]


def cards() -> dict[str, str]:
    """Each card's text, by file name."""
    texts = {}
    for architecture in ARCHITECTURES:
        for described in contracts_of(architecture):
            samples = sample_pictures(described.tag)
            text = card(described, described.name, bool(described.tag), samples=samples)
            texts[f"{described.name}.md"] = str(text)
    return texts


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    texts = cards()
    for path in FOLDER.glob("*.md"):
        if path.name not in texts:
            path.unlink()
    for name, text in texts.items():
        (FOLDER / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
