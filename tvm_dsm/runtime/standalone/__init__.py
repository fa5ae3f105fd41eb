"""Exports a GPU kernel as a cubin with a launcher, for programs that have neither TVM nor this package."""
