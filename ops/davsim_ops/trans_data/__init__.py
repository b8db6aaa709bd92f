"""TransData: between ND and the NZ formats."""

from .op import TRANS_DATA, plan_trans_data
from .rebuild import rebuild_conversion

__all__ = ["TRANS_DATA", "plan_trans_data", "rebuild_conversion"]
