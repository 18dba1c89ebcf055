"""Serving benchmarks: workloads, load generation, results and the deployment planner."""
