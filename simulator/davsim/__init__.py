"""A bit-accurate simulator of the Ascend 950 (DAV_3510)."""
