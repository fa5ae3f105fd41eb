"""Builds, verifies and times candidates in worker processes. It knows a family only through `Problem`."""
