# One model on one NVIDIA GPU. Set the image and the model first; see docs/deploying.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  replicas: 1
  strategy:
    type: Recreate  # A new pod needs the old one's GPU and volume.
  selector:
    matchLabels: {app: engine}
  template:
    metadata:
      labels: {app: engine}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would set ENGINE_ variables.
      terminationGracePeriodSeconds: 75  # preStop, --shutdown-timeout, and the exit.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: engine
          image: registry.example.com/engine:1.1.0
          args:
            - serve
            - Qwen/Qwen3-0.6B
            - --platform=cuda  # Without its GPU the pod fails, and does not serve from the CPU.
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=60
            # Drop each of these two for a model that calls no tools, or does not reason.
            - --enable-auto-tool-choice
            - --reasoning-parser=auto
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: engine, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: engine, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          # /health is 503 until the model is downloaded and warm, which gets 30 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:  # The Service sends requests for a moment after the pod is told to stop.
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: engine-cache}
        - name: shm  # NCCL needs more than a container's 64 MiB, with --tensor-parallel-size.
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: engine-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  selector: {app: engine}
  ports:
    - {name: http, port: 8000, targetPort: http}
