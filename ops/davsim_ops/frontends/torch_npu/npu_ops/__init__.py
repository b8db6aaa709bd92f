"""The ops of `torch.ops.npu` that davsim models."""
