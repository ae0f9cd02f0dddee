"""The scheduler: decides which batch runs next. It is given `now`, and does no I/O."""

from headway.scheduling.cost import CostModel
from headway.scheduling.events import Cancelled, Event, Failed, Finished, Output, Rejected
from headway.scheduling.jobs import Batch, Isolation, Job, Lead, Playback, Result, Tenant, Tier
from headway.scheduling.plan import ModelPlan
from headway.scheduling.scheduler import Scheduler

__all__ = [
    "Batch",
    "Cancelled",
    "CostModel",
    "Event",
    "Failed",
    "Finished",
    "Isolation",
    "Job",
    "Lead",
    "ModelPlan",
    "Output",
    "Playback",
    "Rejected",
    "Result",
    "Scheduler",
    "Tenant",
    "Tier",
]
