"""Where tenants' balances are kept."""
