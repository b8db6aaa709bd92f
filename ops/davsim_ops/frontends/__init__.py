"""Front doors for existing programs: `acl` for C and C++, `torch_npu` for PyTorch."""
