"""What `tvm_dsm.torch` is made of."""
