"""`kvgate suggest`: a contract whose classes, budgets and quotas come from traffic."""
