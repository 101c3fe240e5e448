# Needs the Prometheus operator and KEDA.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: kvgate
spec:
  jobLabel: app  # so that the gateways of both Services are the job `kvgate`
  selector:
    matchLabels: {app: kvgate}
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: kvgate-keys, key: KVGATE_METRICS_KEY}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600}  # a replica takes minutes to come back
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(avg_over_time(kvgate_demand_replicas{job="kvgate", kvgate_backend="main"}[1m]))
        ignoreNullValues: "false"  # no figure is an error, not a reason to scale down
        threshold: "0.7"  # of each replica, which leaves room for bursts
