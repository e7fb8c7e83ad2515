"""Rewrites MODEL_CARDS/ from the weight records."""

from pathlib import Path

from timm_hybrids.hub.cards import card
from timm_hybrids.hub.resolve import contract
from timm_hybrids.models import ARCHITECTURES
from timm_hybrids.weights.registry import records_of

FOLDER = Path(__file__).parent.parent / "MODEL_CARDS"


def pictures(tag: str | None) -> list[str]:
    """What a tag was trained on, if the manual has a picture named after it."""
    return (
        [f"../docs/images/{tag}.png"]
        if (FOLDER.parent / f"docs/images/{tag}.png").is_file()
        else []
    )


def cards() -> dict[str, str]:
    contracts = [
        known
        for name in ARCHITECTURES
        for known in [record.contract for record in records_of(name)] or [contract(name)]
    ]
    return {
        f"{known.name}.md": str(
            card(known, known.name, bool(known.tag), samples=pictures(known.tag))
        )
        for known in contracts
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    fresh = cards()
    for path in FOLDER.glob("*.md"):
        if path.name not in fresh:
            path.unlink()
    for name, content in fresh.items():
        (FOLDER / name).write_text(content, encoding="utf-8")
