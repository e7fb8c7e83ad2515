"""Which files of a Hub folder a new model replaces."""

from ..output.files import Layout, json_with
from ..weights.filenames import CONFIG, CONTRACT, FOLDER_FILES, REFERENCE, WEIGHTS

FOLDER = Layout(
    FOLDER_FILES,
    json_with(CONTRACT, "format_version", "architecture", "preprocessing"),
    renews=(WEIGHTS, CONTRACT, REFERENCE, CONFIG),
)
