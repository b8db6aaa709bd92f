"""TransData: between ND and the NZ formats."""

from .op import TRANS_DATA, plan_trans_data

__all__ = ["TRANS_DATA", "plan_trans_data"]
