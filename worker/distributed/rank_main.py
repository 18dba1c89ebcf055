"""The entry point of a non-driver rank's process."""

import logging
import os
import signal

if __name__ == "__main__":
    # These may be sent to the whole process group, but only the driver decides when to shut down.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logging.basicConfig(format="%(asctime)s rank[%(process)d] %(message)s", datefmt="%H:%M:%S")

    import uvloop

    from ...core.child_process import open_parent_socket
    from ...core.errors import KvbatonError
    from .rank_server import serve_rank

    try:
        uvloop.new_event_loop().run_until_complete(serve_rank(open_parent_socket()))
    except Exception as error:
        logging.error("%s", error, exc_info=not isinstance(error, KvbatonError))
    finally:
        os._exit(1)  # The device thread may be blocked in a collective.
