"""TransData: between ND and the NZ formats."""

from .op import TRANS_DATA, plan_trans_data
from .pairs import FROM_NZ
from .rebuild import rebuild_conversion

__all__ = ["FROM_NZ", "TRANS_DATA", "plan_trans_data", "rebuild_conversion"]
