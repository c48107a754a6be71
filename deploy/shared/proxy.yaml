apiVersion: apps/v1
kind: Deployment
metadata:
  name: respguard
spec:
  replicas: 3
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  selector:
    matchLabels:
      app: respguard
  template:
    metadata:
      labels:
        app: respguard
    spec:
      # 5 seconds to leave the Service, then at most 20 to drain.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      # The Services' names would otherwise become variables that start with RESPGUARD_.
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app: respguard
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        # Otherwise each start would open the undo files to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: respguard
          image: respguard
          env:
            - name: RESPGUARD_CONFIG
              value: /etc/respguard/respguard.toml
            - name: RESPGUARD_HTTP
              value: 0.0.0.0:9380
            - name: RESPGUARD_HTTP_TOKEN
              valueFrom:
                secretKeyRef: { name: respguard, key: http-token }
            - name: RESPGUARD_FLEET_PASSWORD
              valueFrom:
                secretKeyRef: { name: respguard, key: fleet-password }
            - name: RESPGUARD_USER
              valueFrom:
                secretKeyRef: { name: respguard, key: user, optional: true }
            - name: RESPGUARD_PASSWORD
              valueFrom:
                secretKeyRef: { name: respguard, key: password, optional: true }
          ports:
            - { name: redis, containerPort: 6380 }
            - { name: http, containerPort: 9380 }
          # /readyz follows the upstream. While Redis is down, it would take the dashboard out of
          # the Service too, and clients would no longer be told the reason.
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: http }
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests:
              cpu: 500m
              memory: 128Mi
            # The default buffer limits follow from this.
            limits:
              memory: 1Gi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: config, mountPath: /etc/respguard, readOnly: true }
            - { name: undo, mountPath: /var/lib/respguard }
      volumes:
        - name: config
          configMap:
            name: respguard
        - name: undo
          persistentVolumeClaim:
            claimName: respguard-undo
---
apiVersion: v1
kind: Service
metadata:
  name: respguard
spec:
  selector:
    app: respguard
  ports:
    - { name: redis, port: 6380 }
    - { name: http, port: 9380 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: respguard
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: respguard
