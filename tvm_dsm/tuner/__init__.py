"""Tunes a function: its jobs, their trials and records, and the result."""
