"""SLO-aware admission control, with no I/O: events and the time go in, and requests to start or refuse come out.

Read `request` and `controller` first. `placement` decides on an arrival, `dequeue` on a waiter, and both ask a
`backend_queue`, which joins the order of service (`waiting`, `fair_queue`, `peers`) to the choice of a replica (`pool`,
`balancer`) and to the prediction of latency there (`forecast`, `capacity`, `demand`, `replica_load`).
`sessions` decides on first turns, from what `session_demand` has learned and what `session_load` says that it costs.
"""
