"""Annotations that NeMo-Run's parser can use without importing NeMo."""

from typing import Any, Dict, List, Optional, Union

from optim_factories.settings.groups import ParamRule
from optim_factories.settings.schedule import Phase


class Optim:
    """Stands for NeMo's OptimizerModule. Optimizer factories are registered under both."""


class Schedule:
    """Stands for NeMo's LRSchedulerModule. Schedule factories are registered under both."""


Count = Union[int, float]
NoDecay = Union[str, List[str], None]
ParamRules = Optional[List[Union[ParamRule, Dict[str, Any]]]]
Phases = Optional[List[Union[Phase, Dict[str, Any]]]]
