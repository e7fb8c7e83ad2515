"""Weight records, safe reading, key maps and the local store."""

# First, so that registering the models never meets a half-imported module of this package.
import timm  # noqa: F401
