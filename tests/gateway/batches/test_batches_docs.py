from pathlib import Path

from kvgate.gateway.batches import flight, lines, objects, runner, stages
from kvgate.gateway.batches.http import form, transfer
from kvgate.gateway.limits import Limits

PAGE = Path(__file__).parents[3] / "docs" / "batches.md"


def test_the_stated_limits_are_the_real_ones():
    limits = Limits()
    for stated in (
        f"{limits.file_bytes >> 20} MiB, uploaded within {limits.upload_timeout_s / 60:g} minutes",
        f"a name of {form.MAX_FILENAME_CHARS} characters",
        f"{limits.batch_lines:,} lines of up to {limits.body_bytes >> 20} MiB",
        f"{stages.MAX_BLANK_LINES:,} blank",
        f"`custom_id` of {lines.MAX_CUSTOM_ID_CHARS} characters",
        f"| {limits.tenant_stored_bytes >> 30} GiB | {limits.stored_bytes >> 30} GiB |",
        f"| {limits.tenant_stored_objects:,} | {limits.stored_objects:,} |",
        f"| {limits.tenant_unfinished_batches:,} | {limits.unfinished_batches:,} |",
        f"| {transfer.MAX_TENANT_UPLOADS} | {transfer.MAX_UPLOADS} |",
        f"leaves {limits.disk_spare_bytes >> 20} MiB",
        f"kept for {objects.KEEP_S // 86400} days",
        f"first {objects.MAX_LISTED_ERRORS} bad lines",
        f"oldest {runner.JOBS_AT_ONCE} jobs",
        f"After {flight.MAX_STRIKES} such failures",
    ):
        assert stated in PAGE.read_text()
