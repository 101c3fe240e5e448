"""The gateway's bounds on size and time. docs/reference/limits.md lists them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    """Not settings: they are a value only so that tests can reach a limit without the wait."""

    body_bytes: int = 32 << 20  # enough for several photos from a phone, in base64
    body_timeout_s: float = 30.0  # for the whole body to arrive
    tiny_body_bytes: int = 1 << 10  # it is tokenized in less time than it takes to hand to a thread
    small_body_bytes: int = 32 << 10  # these, large bodies and huge ones are each read by threads of their own
    huge_body_bytes: int = 512 << 10
    small_backlog: int = 1024  # small bodies waiting to be read
    large_backlog_bytes: int = 256 << 20  # of large and huge bodies, arriving or waiting to be read
    held_media_bytes: int = 1 << 30  # of images and other media, in requests that wait or run
    unsent_bytes: int = 1 << 20  # of one stream, beyond the socket's own buffers
    stall_timeout_s: float = 30.0  # for a client to take one write
    keep_alive_s: float = 25.0  # of silence on a stream; load balancers allow 30 s or 60 s by default
    drain_s: float = 25.0  # under the 30 s that Kubernetes allows by default

    step_timeout_s: float = 60.0  # added to several times the slowest step that the cost model expects
    restart_timeout_s: float = 600.0  # for the model to load again
    restart_pause_s: float = 0.25  # doubles with each try
    restart_tries: int = 5
    restart_stable_s: float = 60.0  # an engine that stays up this long has its tries back

    upstream_check_every_s: float = 1.0  # a replica's health and load
    upstream_check_timeout_s: float = 5.0
    upstream_stale_s: float = 3.0  # an older reading of a replica's load is unknown
    upstream_probe_s: float = 30.0
    # These two are added to several times the forecast for the prefills that the replica has.
    upstream_first_token_s: float = 120.0
    upstream_idle_s: float = 30.0  # between two tokens

    store_timeout_s: float = 0.5  # for Redis to answer
    lease_s: float = 10.0  # what a gateway holds in Redis outlives its last sign of life by this long
    unlisted_tenants_a_day: int = 100_000  # with stored usage, each a row on disk or a key in Redis

    jwks_refresh_s: float = 60.0  # a key that its issuer has withdrawn works for up to this long
    jwks_retry_s: float = 5.0  # after a fetch that failed, and between those that tokens of unknown keys cause
    jwks_timeout_s: float = 5.0

    stored_response_bytes: int = 256 << 20  # of all tenants' past responses, in memory
    stored_response_s: float = 24 * 3600.0  # since one was last used

    file_bytes: int = 200 << 20
    upload_timeout_s: float = 900.0
    batch_lines: int = 50_000
    tenant_stored_bytes: int = 2 << 30  # of files, and of the results of unfinished jobs
    stored_bytes: int = 20 << 30
    tenant_stored_objects: int = 5_000  # files, and as many jobs
    stored_objects: int = 100_000
    tenant_unfinished_batches: int = 100
    unfinished_batches: int = 1_000
    disk_spare_bytes: int = 256 << 20  # left free, so that usage can be saved and files deleted
    batch_tick_s: float = 1.0  # jobs are looked over this often, and their pauses count in these

    watch_every_s: float = 0.5  # the contract file
