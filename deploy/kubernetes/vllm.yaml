apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      terminationGracePeriodSeconds: 90
      enableServiceLinks: false  # VLLM_PORT would be taken for one of vLLM's own settings
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.11.0
          args:
            - --model=Qwen/Qwen2.5-7B-Instruct
            - --max-num-seqs=1024  # as in contract.yaml. vLLM's default on an H100 or H200; on most other GPUs it is 256
            - --scheduling-policy=priority
            - --enable-prompt-tokens-details
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes  # Qwen2.5's format
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # it has left the DNS name, so the gateways let its replies finish and send no more
              exec: {command: [sleep, "60"]}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  clusterIP: None  # headless: its name resolves to every ready pod, and kvgate chooses among them
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-from-kvgate  # neither vLLM nor Redis asks for a key here
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [vllm, redis]}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app, operator: In, values: [kvgate, kvgate-batches]}
