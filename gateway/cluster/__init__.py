"""What gateways that serve one contract share through Redis: quotas, leases and the load on each replica."""
