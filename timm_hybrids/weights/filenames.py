"""The files of a Hub folder. No other module spells their names."""

CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
CONTRACT, REFERENCE, PROBE_REPORT = "contract.json", "reference.safetensors", "probe.json"
# The reference's keys that begin with LEARNT can confirm a training image, so they lie apart and are never published.
TRAINING_IMAGES, LEARNT, GITIGNORE = "training_images.safetensors", "learnt", ".gitignore"
PICTURES = ("learning_curve.png", "confusion_matrix.png")
PICKLED_WEIGHTS = "pytorch_model.bin"
SHARD_INDEX = ".index.json"
# Where timm and transformers put weights, in the order in which they are looked for.
WEIGHT_FILES = (
    *(WEIGHTS, WEIGHTS + SHARD_INDEX, PICKLED_WEIGHTS, PICKLED_WEIGHTS + SHARD_INDEX),
    *("pytorch_model.pth", "model.pth"),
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
