"""Recommends a deployment by simulating it from the profile of one worker."""
