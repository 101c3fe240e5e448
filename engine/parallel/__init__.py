"""One model on several processes, as one `Decoder`. Rank 0, the lead, is the process that has the scheduler."""
