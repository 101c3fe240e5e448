"""A Grafana dashboard and Prometheus alerts, made from a contract."""
