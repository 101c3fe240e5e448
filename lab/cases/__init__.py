"""One request under a stated load, put to the server's own rules, quotas and admission."""
