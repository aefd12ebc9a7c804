# `shoal serve` in one pod, with a worker for each of the pod's GPUs. It needs no KubeRay.
#     kubectl create secret generic shoal --from-literal=api-key="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shoal
spec:
  replicas: 1 # replicas share no cache: add GPUs to the pod first
  selector:
    matchLabels: {app: shoal}
  template:
    metadata:
      labels: {app: shoal}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60 # the preStop pause, the drain, and Ray's shutdown
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: shoal
          image: registry.example.com/shoal:0.1.0
          args:
            - shoal
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --device=cuda # by default, a pod that finds no driver would serve on its CPUs
            - --host=0.0.0.0
            - --drain-timeout=30
          env:
            - name: SHOAL_API_KEY
              valueFrom:
                secretKeyRef: {name: shoal, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: shoal, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          # The port opens once the model is loaded. This allows 30 minutes for that.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          # Failing this restarts the pod, and a busy or draining server does not fail it.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Failing this only keeps new requests away.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            preStop: # requests still arrive while the Service forgets the pod
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: "1"}
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /home/shoal/.cache}
      volumes:
        - name: shm # Ray's object store
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: cache # downloaded weights: a PersistentVolumeClaim would keep them for the next pod
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: shoal
spec:
  selector: {app: shoal}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
