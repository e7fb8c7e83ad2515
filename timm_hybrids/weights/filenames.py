"""The files of a Hub folder."""

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
CARD = "README.md"
CONTRACT = "contract.json"
REFERENCE = "reference.safetensors"
PROBE_REPORT = "probe.json"
PICTURES = ("learning_curve.png", "confusion_matrix.png", "predicted_against_true.png")
GITIGNORE = ".gitignore"

# The reference's keys that begin with LEARNT can confirm a training image, so they lie in a file of
# their own, which is never published.
LEARNT = "learnt"
TRAINING_IMAGES = "training_images.safetensors"

PICKLED_WEIGHTS = "pytorch_model.bin"
SHARD_INDEX = ".index.json"
# Where timm and transformers put weights, in the order in which they are looked for.
WEIGHT_FILES = (
    WEIGHTS,
    WEIGHTS + SHARD_INDEX,
    PICKLED_WEIGHTS,
    PICKLED_WEIGHTS + SHARD_INDEX,
    "pytorch_model.pth",
    "model.pth",
)
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pth.tar", ".bin", ".pt", ".ckpt")

# What describes one set of weights, and so must not outlive it.
FOLDER_FILES = (
    WEIGHTS,
    CONTRACT,
    REFERENCE,
    TRAINING_IMAGES,
    CONFIG,
    CARD,
    PICKLED_WEIGHTS,
    PROBE_REPORT,
    *PICTURES,
)
