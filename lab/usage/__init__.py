"""`kvgate usage`: the charges in request logs, added up."""
