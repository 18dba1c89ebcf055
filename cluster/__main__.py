"""Entry point of a ManagedProcess: `python -m kvbaton.cluster KIND`."""

import dataclasses
import signal
import sys
import time

from ..core.settings.launch import ServeSettings
from ..core.settings.roles import WorkerSettings
from .entrypoints import serve_worker
from .managed_process import ParentChannel
from .process import run_as_process_main
from .ray_session import run_ray_head


def _run_worker() -> None:
    parent = ParentChannel("worker")
    arguments = parent.arguments
    with run_as_process_main("+".join(arguments["roles"]), parent):
        roles = {role: WorkerSettings(**values) for role, values in arguments["roles"].items()}
        serve_worker(roles, arguments["router_address"], arguments["token"])


def _run_launcher() -> None:
    parent = ParentChannel("launcher")
    with run_as_process_main("router", parent):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        from .launcher import serve_cluster

        settings = ServeSettings(**parent.arguments["settings"])
        serve_cluster(settings, lambda cluster: parent.send_reply(dataclasses.asdict(cluster)))


def _run_ray() -> None:
    parent = ParentChannel("ray")
    with run_as_process_main("ray", parent):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with run_ray_head("127.0.0.1") as address:
            parent.send_reply({"address": address})
            while True:
                time.sleep(0.1)


if __name__ == "__main__":
    # There is nothing to clean up yet, so SIGINT exits without a KeyboardInterrupt traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    {"worker": _run_worker, "ray": _run_ray, "launcher": _run_launcher}[sys.argv[1]]()
