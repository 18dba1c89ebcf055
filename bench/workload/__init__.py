"""Workload definitions, and the request schedules that are generated from them."""
