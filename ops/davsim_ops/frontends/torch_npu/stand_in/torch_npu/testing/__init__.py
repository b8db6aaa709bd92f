"""The helpers that tests written for `torch_npu` import."""
