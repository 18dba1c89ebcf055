"""Request queueing, routing and failover.

Nothing here performs I/O, and `Dispatcher` takes its clock as a parameter, so the planner runs this
package on a virtual clock.
"""
