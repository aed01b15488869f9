"""The exception and the warning that jaxlik raises."""


class InputError(ValueError):
    """Data, parameters, options or a user's function that jaxlik cannot work with."""


class ConvergenceWarning(UserWarning):
    """A fit, or some replicates of it, did not reach an ordinary maximum."""
