"""What the commands do, as functions that return typed results."""

from davsim._executor import open_executor, spread
from davsim.crosscheck.expected import ExpectedCall
from davsim.crosscheck.history import HOST, History
from davsim.crosscheck.links.live import LinkWatcher
from davsim.crosscheck.logs.passed_over import PassedOver
from davsim.crosscheck.plugin import Match, Reference, Remarks, dumped_calls
from davsim.crosscheck.tiling import TilingField
from davsim.crosscheck.verdict import KernelComparison, PairedCall

from .cases import CaseResult
from .check import CheckResult, Consumer, check_case, check_file
from .compare import Comparison, compare_files
from .cut import Cut, cut
from .exit_status import ExitStatus, Judged
from .export import Exported, export_dump
from .extract import Extracted, extract
from .inspect import Inspected, InspectedTensor, inspect, inspect_all, inspectable
from .locate import Hop, Location, locate
from .replay import Change, LiveTensor, Replay, ReplayResult, replay
from .run import LaunchSummary, RunResult, run_case, run_cases
from .verify import Placement, Verification, VerifiedCall, verify

__all__ = [
    "HOST",
    "CaseResult",
    "Change",
    "CheckResult",
    "Comparison",
    "Consumer",
    "Cut",
    "ExitStatus",
    "ExpectedCall",
    "Exported",
    "Extracted",
    "History",
    "Hop",
    "Inspected",
    "InspectedTensor",
    "Judged",
    "KernelComparison",
    "LaunchSummary",
    "LinkWatcher",
    "LiveTensor",
    "Location",
    "Match",
    "PairedCall",
    "PassedOver",
    "Placement",
    "Reference",
    "Remarks",
    "Replay",
    "ReplayResult",
    "RunResult",
    "TilingField",
    "Verification",
    "VerifiedCall",
    "check_case",
    "check_file",
    "compare_files",
    "cut",
    "dumped_calls",
    "export_dump",
    "extract",
    "inspect",
    "inspect_all",
    "inspectable",
    "locate",
    "open_executor",
    "replay",
    "run_case",
    "run_cases",
    "spread",
    "verify",
]
