"""Runs one Ray node until it is killed: `ray_node.py TEMP_DIRECTORY ADDRESS [HEAD_ADDRESS]`.

`ray start` is not used, because its head sends a usage report even with usage statistics disabled.
"""

import os
import signal
import sys
from pathlib import Path

from kvbaton.cluster.ray_session import OFFLINE_RAY_ENVIRONMENT, run_ray_head

if __name__ == "__main__":
    os.environ.update(OFFLINE_RAY_ENVIRONMENT)
    import ray

    temp_directory, address, *head = sys.argv[1:]
    if head:
        parameters = ray._private.parameter.RayParams(
            gcs_address=head[0],
            node_ip_address=address,
            num_cpus=1,
            num_gpus=0,
            object_store_memory=80 << 20,
            temp_dir=temp_directory,
            # The nodes share a disk, and would race for the default names.
            raylet_socket_name=f"{temp_directory}/raylet-{address}",
            plasma_store_socket_name=f"{temp_directory}/store-{address}",
        )
        node = ray._private.node.Node(parameters, head=False)
        print("joined", flush=True)
        signal.pause()
    else:
        with run_ray_head(address, Path(temp_directory), num_cpus=0, num_gpus=0) as gcs_address:
            print(f"head at {gcs_address} ", flush=True)
            signal.pause()
