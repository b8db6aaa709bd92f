"""`torch_npu.contrib`. Only `transfer_to_npu` is modelled."""
