"""`ray start`, without its look-ups of the outside world. No flag turns them off.

The dashboard's process asks clouds' metadata services, even without the dashboard and usage
reporting. The command seeks its route to the internet, even with --node-ip-address.
"""

import sys

from ray._private import services
from ray._private.node import Node
from ray.scripts.scripts import main

if __name__ == "__main__":
    Node.start_api_server = lambda self, **_: None
    (host,) = (it.partition("=")[2] for it in sys.argv if it.startswith("--node-ip-address="))
    services.get_node_ip_address = lambda address=None: host
    main()
