"""One schedule per file. Importing a file registers it. Standard library only."""

from optim_factories.schedules import (  # noqa: F401
    cosine_annealing,
    cosine_restarts,
    flat,
    inverse_sqrt,
    linear,
    multistep,
    phases,
    polynomial,
    wsd,
)
