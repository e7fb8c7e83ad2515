"""Running a model over images: outputs, features, scores and costs."""
