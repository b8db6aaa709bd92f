"""ViewCopy: the strided copy kernel, and the host routing that often picks another."""

from .op import VIEW_COPY, plan_view_copy
from .routing import route_copy
from .rules import AI_CPU_DTYPES, VECTOR_DTYPES

__all__ = ["AI_CPU_DTYPES", "VECTOR_DTYPES", "VIEW_COPY", "plan_view_copy", "route_copy"]
