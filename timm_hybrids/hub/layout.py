"""Which files of a Hub folder a new model replaces."""

from ..output.files import OutputFolder, json_with
from ..weights.filenames import CONFIG, CONTRACT, FOLDER_FILES, REFERENCE, TRAINING_IMAGES, WEIGHTS

FOLDER = OutputFolder(
    FOLDER_FILES,
    json_with(CONTRACT, "format_version", "architecture", "preprocessing"),
    renews=(WEIGHTS, CONTRACT, REFERENCE, TRAINING_IMAGES, CONFIG),
)
