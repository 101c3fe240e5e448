"""The contract's JSON Schema and ready contracts. Data only."""
