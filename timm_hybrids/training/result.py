"""What an estimator that release 0.2.0 pickled holds. `estimators` reads it into today's result."""


class FitResult:
    """Unpickling puts the stored fields in its `__dict__`."""
