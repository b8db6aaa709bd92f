"""What the commands do, as functions that return typed results."""

from .divergence import Change
from .exit_status import ExitStatus
from .extract import Extracted, extract
from .history import History, TracedTensor
from .locate import Hop, Location, locate
from .replay import LiveTensor, Replay, ReplayResult, replay
from .run import LaunchSummary, RunResult, run_case, run_cases

__all__ = [
    "Change",
    "ExitStatus",
    "Extracted",
    "History",
    "Hop",
    "LaunchSummary",
    "LiveTensor",
    "Location",
    "Replay",
    "ReplayResult",
    "RunResult",
    "TracedTensor",
    "extract",
    "locate",
    "replay",
    "run_case",
    "run_cases",
]
