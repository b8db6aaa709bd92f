"""Why a call was fed other bytes: a fault in them, another tensor, or an earlier call."""
