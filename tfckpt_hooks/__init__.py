"""Staged, retried and verified checkpoints for TensorFlow Estimator.

The names below, and those of `tfckpt_hooks.testing`, are public. Every other module is private.
Importing this package does not load TensorFlow.
"""

from tfckpt_hooks.api import Run, open_run
from tfckpt_hooks.errors import CheckpointError, WriterConflictError
from tfckpt_hooks.events import CheckpointEvent, CheckpointStatus
from tfckpt_hooks.operations.report import Advice, JobReport, RunReport
from tfckpt_hooks.operations.results import (
    Check,
    CheckpointInfo,
    CheckpointVerdict,
    ExportResult,
    GcPlan,
    Leftover,
    Listing,
    PinResult,
    ProgressUpdate,
    PrunePlan,
    PushResult,
    RepairPlan,
    RunStatus,
    StagedInfo,
    StageInfo,
    TensorInfo,
    Verification,
)
from tfckpt_hooks.policy.pacing import RateLimit
from tfckpt_hooks.policy.retention import Retention
from tfckpt_hooks.policy.retry import RetryPolicy
from tfckpt_hooks.training.attach import attach
from tfckpt_hooks.training.listener import StagedCheckpointListener
from tfckpt_hooks.training.patches.gin import configurable as _configurable

__all__ = [
    "Advice",
    "Check",
    "CheckpointError",
    "CheckpointEvent",
    "CheckpointInfo",
    "CheckpointStatus",
    "CheckpointVerdict",
    "ExportResult",
    "GcPlan",
    "JobReport",
    "Leftover",
    "Listing",
    "PinResult",
    "ProgressUpdate",
    "PrunePlan",
    "PushResult",
    "RateLimit",
    "RepairPlan",
    "Retention",
    "RetryPolicy",
    "Run",
    "RunReport",
    "RunStatus",
    "StageInfo",
    "StagedCheckpointListener",
    "StagedInfo",
    "TensorInfo",
    "Verification",
    "WriterConflictError",
    "attach",
    "open_run",
]

_configurable(RateLimit)
_configurable(Retention)
_configurable(RetryPolicy)
_configurable(StagedCheckpointListener)
