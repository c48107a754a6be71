# respguard as a sidecar, for Kubernetes 1.29 or later. The app connects to 127.0.0.1:6380.
# Put in your own two images and your upstream, then:
#
#   kubectl create secret generic respguard --from-literal=http-token=$(openssl rand -hex 16)
#   kubectl apply --filename deploy/kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: respguard
data:
  respguard.toml: |
    workers = 1

    [[ttl]]
    prefix = "cache:"
    ttl = "5m"
    jitter = "20%"

    [audit]
    path = "-"
    level = "findings"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 2
  selector:
    matchLabels:
      app: app
  template:
    metadata:
      labels:
        app: app
    spec:
      # The app's usual 30 seconds, then at most 20 for respguard to drain.
      terminationGracePeriodSeconds: 55
      # An init container that restarts is up before the app starts, and stops after it has ended.
      initContainers:
        - name: respguard
          image: registry.example.com/respguard:0.3.0
          restartPolicy: Always
          env:
            - name: RESPGUARD_LISTEN
              value: 127.0.0.1:6380
            - name: RESPGUARD_UPSTREAM
              value: redis://redis:6379
            - name: RESPGUARD_SERVICE
              value: app
            - name: RESPGUARD_CONFIG
              value: /etc/respguard/respguard.toml
            # Probes and Prometheus come from outside the pod. The probes need no token.
            - name: RESPGUARD_HTTP
              value: 0.0.0.0:9380
            - name: RESPGUARD_HTTP_TOKEN
              valueFrom:
                secretKeyRef:
                  name: respguard
                  key: http-token
          ports:
            - name: respguard-http
              containerPort: 9380
          # /readyz follows the upstream: as a readiness probe it would take every pod out of
          # service when Redis is down. Add one only if the app is of no use without Redis.
          startupProbe:
            httpGet:
              path: /healthz
              port: 9380
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet:
              path: /healthz
              port: 9380
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            # The default buffer limits follow from this.
            limits:
              memory: 512Mi
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            # With a subPath the file would never be updated, and the policy never reloaded.
            - name: respguard
              mountPath: /etc/respguard
              readOnly: true
      containers:
        - name: app
          image: registry.example.com/app:1.0.0
          env:
            - name: REDIS_URL
              value: redis://127.0.0.1:6380
      volumes:
        - name: respguard
          configMap:
            name: respguard
