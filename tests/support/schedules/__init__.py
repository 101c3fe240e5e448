"""A whole gateway in virtual time, under traffic and faults that one seed decides."""
