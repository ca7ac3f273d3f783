# Runs one kvloom daemon on each node. docs/guides/deploy.md shows how to create the node's two directories
# and the secret, and what to add to an engine's pod.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvloom
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kvloom
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvloom
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30  # the daemon spends up to 20 s on its queued writes
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001  # the engines must run as this user too, because only its owner can use the socket
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: kvloom
          image: kvloom:0.1.0
          args:
            - server
            - --json
            - --listen=/run/kvloom/kvloom.sock
            - --memory=16GiB
            - --disk=/var/cache/kvloom
            - --disk-size=100GiB
            - --http=0.0.0.0:8080  # the kubelet and Prometheus connect to the pod's address
          env:
            - name: KVLOOM_HTTP_KEY
              valueFrom:
                secretKeyRef: {name: kvloom, key: http-key}
          ports:
            - {name: http, containerPort: 8080}
          # The probes do not use /health: a daemon with a failing tier still serves, and a restart would only empty its RAM.
          startupProbe:
            httpGet: {path: /healthcheck, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
          resources:  # the memory limit must cover all of --memory, plus 1 to 2 GiB
            requests: {cpu: "2", memory: 18Gi}
            limits: {memory: 18Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: socket, mountPath: /run/kvloom}
            - {name: disk, mountPath: /var/cache/kvloom}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # The directories must exist. With DirectoryOrCreate, the kubelet would create them with root as their owner.
        - name: socket
          hostPath: {path: /run/kvloom, type: Directory}
        - name: disk
          hostPath: {path: /var/cache/kvloom, type: Directory}
        - name: tmp
          emptyDir: {}
