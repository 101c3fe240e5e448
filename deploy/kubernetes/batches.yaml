# A batch job lives on the gateway that took it, so /v1/files and /v1/batches go to this one, which has a disk.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvgate-batches
spec:
  serviceName: kvgate-batches
  selector:
    matchLabels: {app: kvgate-batches}
  template:
    metadata:
      labels: {app: kvgate-batches}
    spec:
      terminationGracePeriodSeconds: 35  # a drain of up to 25 s, and the last export
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # or each start would open the stored prompts to the group
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kvgate
          image: kvgate
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - secretRef: {name: kvgate-keys}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: contract, mountPath: /etc/kvgate, readOnly: true}
            - {name: home, mountPath: /var/lib/kvgate}
            - {name: tmp, mountPath: /tmp}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:  # and none for readiness: files and jobs are served while vLLM is away
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
      volumes:
        - {name: contract, configMap: {name: kvgate-contract}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 25Gi}  # kvgate stores up to 20 GiB
---
apiVersion: v1
kind: Service
metadata:
  name: kvgate-batches
  labels: {app: kvgate}
spec:
  selector: {app: kvgate-batches}
  ports:
    - {name: http, port: 8000, targetPort: http}
