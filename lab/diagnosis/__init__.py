"""From a server's status or its request log to the bottleneck and the contract key to change."""
