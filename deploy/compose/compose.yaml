# One gateway with its embedded engine, Redis, an OpenTelemetry collector, Prometheus and Grafana, all on loopback.
name: kvgate

x-kvgate: &kvgate  # no `image`: two builds that export one name at once can fail
  build: ../..
  pull_policy: build

services:
  kvgate:
    <<: *kvgate
    ports: ["127.0.0.1:8000:8000"]
    environment:
      KVGATE_API_KEY: ${KVGATE_API_KEY:?choose a key for clients}
      KVGATE_ADMIN_KEY: ${KVGATE_ADMIN_KEY:?choose a key for the live page and Grafana}
      KVGATE_METRICS_KEY: ${KVGATE_METRICS_KEY:?choose a key for Prometheus}
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://collector:4318/v1/traces
    volumes:
      - ./kvgate:/etc/kvgate:ro  # the folder, so that a file renamed into place is reloaded
      - home:/var/lib/kvgate
    stop_grace_period: 35s  # a drain takes up to 25
    restart: unless-stopped
    depends_on: [redis, collector]

  # Writes the dashboard and the alerts from the contract, at each `up`. Prometheus reads the alerts when it starts.
  monitoring:
    <<: *kvgate
    command: [monitoring, /etc/kvgate/contract.yaml, --output, /var/lib/kvgate]
    volumes: ["./kvgate:/etc/kvgate:ro", "generated:/var/lib/kvgate"]

  redis:
    image: redis:7.4
    command: [redis-server, --appendonly, "yes"]
    volumes: ["redis:/data"]
    restart: unless-stopped

  collector:
    image: otel/opentelemetry-collector:0.128.0
    volumes: ["./collector.yaml:/etc/otelcol/config.yaml:ro"]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    secrets: [metrics_key]
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro", "generated:/generated:ro", "prometheus:/prometheus"]
    depends_on:
      monitoring: {condition: service_completed_successfully}

  grafana:
    image: grafana/grafana:12.0.2
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${KVGATE_ADMIN_KEY}
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/kvgate.yaml:ro
      - generated:/generated:ro
    depends_on: [prometheus]

secrets:
  metrics_key: {environment: KVGATE_METRICS_KEY}

volumes: {home: {}, generated: {}, redis: {}, prometheus: {}}
