# The store in which the proxies share findings and budgets. No command waits for it, so one pod is
# enough. It needs no volume, since the proxies write everything again when it restarts.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: respguard-store
spec:
  replicas: 1
  # Two stores at once would split the fleet.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: respguard-store
  template:
    metadata:
      labels:
        app: respguard-store
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: redis
          image: redis:8
          command:
            - sh
            - -c
            # On its input, the password is in no command line.
            - |
              exec redis-server - <<END
              requirepass "$PASSWORD"
              maxmemory 192mb
              save ""
              END
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: { name: respguard, key: fleet-password }
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: redis }
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
            limits:
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: respguard-store
spec:
  selector:
    app: respguard-store
  ports:
    - { name: redis, port: 6379 }
