"""Factories of schedules, phases and parameter rules."""

from typing import Any

from nemo_run.config import get_type_namespace

from optim_factories.factories.registry import SCHEDULE_NAMESPACES, check_schedule, config_factory
from optim_factories.settings.calls import read_call
from optim_factories.settings.errors import Report
from optim_factories.settings.groups import RULE_FIELDS, ParamRule
from optim_factories.settings.schedule import Phase, check_phase
from optim_factories.targets import modules, schedules

flat = config_factory(schedules.flat, SCHEDULE_NAMESPACES, check_schedule)
cosine_annealing = config_factory(schedules.cosine_annealing, SCHEDULE_NAMESPACES, check_schedule)
linear = config_factory(schedules.linear, SCHEDULE_NAMESPACES, check_schedule)
polynomial = config_factory(schedules.polynomial, SCHEDULE_NAMESPACES, check_schedule)
inverse_sqrt = config_factory(schedules.inverse_sqrt, SCHEDULE_NAMESPACES, check_schedule)
wsd = config_factory(schedules.wsd, SCHEDULE_NAMESPACES, check_schedule)
cosine_restarts = config_factory(schedules.cosine_restarts, SCHEDULE_NAMESPACES, check_schedule)
multistep = config_factory(schedules.multistep, SCHEDULE_NAMESPACES, check_schedule)
phases = config_factory(schedules.phases, SCHEDULE_NAMESPACES, check_schedule)


def _check_phase(config: Any, report: Report) -> None:
    check_phase(Phase(**read_call(config).arguments), "", report)


phase = config_factory(schedules.phase, (get_type_namespace(Phase),), _check_phase)
param_rule = config_factory(modules.param_rule, (get_type_namespace(ParamRule),), checks=RULE_FIELDS)
