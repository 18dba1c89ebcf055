"""Starts and supervises a router and its workers, as local processes or on Ray."""

from .background import launch
from .endpoints import Cluster

__all__ = ["Cluster", "launch"]
