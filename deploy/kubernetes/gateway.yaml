apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvgate
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app: kvgate}
  template:
    metadata:
      labels: {app: kvgate}
    spec:
      terminationGracePeriodSeconds: 40  # the pause below, a drain of up to 25 s, and the last export
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: kvgate}
      containers:
        - name: kvgate
          image: kvgate
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - secretRef: {name: kvgate-keys}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: contract, mountPath: /etc/kvgate, readOnly: true}
            - {name: home, mountPath: /var/lib/kvgate}
            # An upload that is sent here by mistake is refused, and not lost with the pod. See batches.yaml.
            - {name: no-state, mountPath: /var/lib/kvgate/.local/state, readOnly: true}
            - {name: tmp, mountPath: /tmp}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:  # until the Service has stopped sending it requests
              exec: {command: [sleep, "5"]}
      volumes:
        - {name: contract, configMap: {name: kvgate-contract}}
        - {name: home, emptyDir: {}}
        - {name: no-state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: kvgate
  labels: {app: kvgate}
spec:
  selector: {app: kvgate}
  sessionAffinity: ClientIP  # a gateway knows only its own sessions and stored responses
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: kvgate}
