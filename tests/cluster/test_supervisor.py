"""The supervisor's restart and scaling decisions, with a fake launch backend and router."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import pytest

from kvbaton.cluster.launch_backend import WorkerProcess, plan_processes
from kvbaton.cluster.supervisor import RestartPolicy, Supervisor
from kvbaton.core.errors import LaunchError
from kvbaton.core.settings.launch import load_settings
from kvbaton.proto.codec import ROLE_TO_WIRE
from kvbaton.proto.v1 import control_pb2
from support.polling import wait_until

POLICY = RestartPolicy(poll_interval_s=0.002, initial_backoff_s=0.02, max_backoff_s=0.16)


class FakeDeployment:
    """A launch backend and a router. By default, `on_start` joins a process immediately."""

    control_port = 1
    is_healthy = True

    def __init__(self, **flags):
        self.settings = load_settings(flags)
        self.initial_processes = plan_processes(self.settings, num_gpus=0)
        self.joined, self.alive, self.starts = {}, {}, []
        self.target = None
        self.on_start = self.joined.__setitem__
        self.ready_event, self.shutdown_event = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def start_worker(self, roles, _control_port):
        self.starts.append((roles, asyncio.get_running_loop().time()))
        pid = len(self.starts)
        exit_future = self.alive[pid] = asyncio.get_running_loop().create_future()
        self.on_start(pid, roles)
        try:
            yield WorkerProcess("host", pid, lambda: exit_future)
        finally:
            del self.alive[pid]
            self.joined.pop(pid, None)

    def get_status(self):
        workers = [
            control_pb2.WorkerStatus(host="host", pid=pid, role=ROLE_TO_WIRE[role])
            for pid, roles in self.joined.items()
            for role in roles
        ]
        return control_pb2.StatusResponse(workers=workers, target=self.target)

    def exit_process(self, pid, reason="crashed"):
        self.alive[pid].set_result(reason)

    def run_supervisor(self):
        return Supervisor(self.settings, self, self, POLICY).run(
            self.ready_event.set, self.shutdown_event
        )

    @asynccontextmanager
    async def serve(self):
        async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
            tasks.create_task(self.run_supervisor())
            await self.ready_event.wait()
            yield
            self.shutdown_event.set()
        assert not self.alive

    async def wait_for_many_polls(self):
        for _ in range(50):
            await asyncio.sleep(POLICY.poll_interval_s)

    def list_joined_roles(self):
        return sorted(self.joined.values())


async def test_worker_load_failure_fails_the_launch_and_stops_the_other_workers():
    deployment = FakeDeployment(gen=2)
    deployment.on_start = lambda pid, _: pid == 3 and deployment.exit_process(pid, "no config.json")
    with pytest.raises(LaunchError, match=r"gen worker \(pid 3 on host\).*no config.json"):
        await deployment.run_supervisor()
    assert len(deployment.starts) == 3
    assert not deployment.alive
    assert not deployment.ready_event.is_set()


async def test_worker_that_never_joins_fails_the_launch_after_start_timeout():
    deployment = FakeDeployment(start_timeout_s=0.05)
    deployment.on_start = lambda *_: None
    with pytest.raises(LaunchError, match="start_timeout_s"):
        await deployment.run_supervisor()
    assert not deployment.alive


async def test_colocated_process_is_not_ready_until_both_roles_join():
    deployment = FakeDeployment(share_process=True, start_timeout_s=0.1)
    deployment.on_start = lambda pid, _: deployment.joined.update({pid: ("gen",)})
    with pytest.raises(LaunchError, match="ctx\\+gen"):
        await deployment.run_supervisor()
    assert len(deployment.starts) == 1


async def test_crash_loop_backs_off_without_affecting_other_workers():
    deployment = FakeDeployment()
    async with deployment.serve():
        deployment.on_start = lambda pid, _: deployment.exit_process(pid)
        deployment.exit_process(2)
        await wait_until(lambda: len(deployment.starts) == 6)
        assert 1 in deployment.alive
    delays_s = [
        later[1] - earlier[1] for earlier, later in itertools.pairwise(deployment.starts[1:])
    ]
    assert all(delay_s >= 0.019 * 2**attempt for attempt, delay_s in enumerate(delays_s))


async def test_worker_that_is_disconnected_from_the_router_is_replaced():
    deployment = FakeDeployment(hang_timeout_s=0.5)
    async with deployment.serve():
        del deployment.joined[2]
        await wait_until(lambda: 3 in deployment.joined)
        assert 2 not in deployment.alive
        assert deployment.joined[3] == ("gen",)


async def test_drained_worker_is_not_replaced():
    deployment = FakeDeployment(gen=2)
    async with deployment.serve():
        deployment.target = {"ctx": 1, "gen": 1}
        deployment.exit_process(3, "drained")
        await deployment.wait_for_many_polls()
        assert len(deployment.starts) == 3


async def test_scaling_prefers_role_changes_to_new_workers():
    deployment = FakeDeployment(ctx=2)
    async with deployment.serve():
        deployment.target = {"ctx": 1, "gen": 3}
        await deployment.wait_for_many_polls()
        assert [roles for roles, _ in deployment.starts[3:]] == [("gen",)]
        deployment.joined[1] = ("gen",)
        await deployment.wait_for_many_polls()
        deployment.exit_process(1)
        await wait_until(lambda: 5 in deployment.joined)
        assert deployment.list_joined_roles() == [("ctx",), ("gen",), ("gen",), ("gen",)]


async def test_scaling_down_stops_a_worker_that_is_still_loading():
    deployment = FakeDeployment()
    async with deployment.serve():
        deployment.on_start = lambda *_: None
        deployment.target = {"ctx": 1, "gen": 2}
        await wait_until(lambda: 3 in deployment.alive)
        deployment.target = {"ctx": 1, "gen": 1}
        await wait_until(lambda: 3 not in deployment.alive)
        assert sorted(deployment.alive) == [1, 2]


async def test_externally_started_worker_counts_towards_the_target():
    deployment = FakeDeployment()
    async with deployment.serve():
        deployment.joined[99] = ("gen",)
        deployment.target = {"ctx": 1, "gen": 2}
        await deployment.wait_for_many_polls()
        assert len(deployment.starts) == 2


async def test_colocated_process_restarts_with_both_roles_after_one_disconnected():
    deployment = FakeDeployment(share_process=True)
    async with deployment.serve():
        deployment.joined[1] = ("gen",)
        await deployment.wait_for_many_polls()
        deployment.exit_process(1)
        await wait_until(lambda: 2 in deployment.joined)
        assert deployment.list_joined_roles() == [("ctx", "gen")]
