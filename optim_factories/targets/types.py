"""Annotations that NeMo-Run's parser can use without importing NeMo."""


class Optim:
    """Stands for NeMo's OptimizerModule. Optimizer factories are registered under both."""


class Schedule:
    """Stands for NeMo's LRSchedulerModule. Schedule factories are registered under both."""
