# One Shoal cluster behind replicated front ends. It needs KubeRay 1.6 or later, and a secret with two keys:
#     kubectl create secret generic shoal --from-literal=api-key=... --from-literal=admin-key=...
# Each front-end pod joins Ray, and runs the same command: the first starts the workers, and the others join it.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: shoal-replicated
  annotations: # each container has its own command, and finds its `ray start` in KUBERAY_GEN_RAY_START_CMD
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: "2.61.0" # the image's
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"} # it runs the supervisor and the controller, and no worker
    template:
      spec:
        securityContext: {runAsNonRoot: true}
        containers:
          - name: ray-head
            image: registry.example.com/shoal:0.1.0
            command: &start-ray [bash, -c, 'ulimit -n 65536; eval "$KUBERAY_GEN_RAY_START_CMD"']
            env:
              - &niceness {name: RAY_worker_niceness, value: "0"}
              - &hub-token
                name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: shoal, key: hf-token, optional: true}
            resources:
              requests: {cpu: "4", memory: 8Gi}
              limits: {memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 3 # raise `replicas` to this before a roll, and the roll keeps two workers serving
      rayStartParams: {}
      template:
        spec:
          securityContext: {runAsNonRoot: true}
          containers:
            - name: ray-worker
              image: registry.example.com/shoal:0.1.0
              command: *start-ray
              env: [*niceness, *hub-token]
              resources:
                requests: {cpu: "4", memory: 32Gi}
                limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
    - groupName: front-end
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          labels: {app: shoal-front-end}
        spec:
          enableServiceLinks: false
          terminationGracePeriodSeconds: 60 # the preStop pause, and the drain
          securityContext: {runAsNonRoot: true}
          containers:
            - name: front-end
              image: registry.example.com/shoal:0.1.0
              command: [bash, -c]
              args: # without --block, `ray start` returns once Ray runs
                - >-
                  eval "${KUBERAY_GEN_RAY_START_CMD//--block/}" &&
                  exec shoal serve HuggingFaceTB/SmolLM2-135M-Instruct --name shoal --ray-address auto
                  --api-server-count 2 --workers 2 --device cuda --host 0.0.0.0 --drain-timeout 30
              env:
                - *hub-token
                - name: SHOAL_API_KEY
                  valueFrom:
                    secretKeyRef: {name: shoal, key: api-key}
                - name: SHOAL_ADMIN_KEY
                  valueFrom:
                    secretKeyRef: {name: shoal, key: admin-key}
              ports:
                - {name: http, containerPort: 8000}
                - {name: grpc, containerPort: 50051}
              # The port opens once the workers have loaded the model. This allows 30 minutes for that.
              startupProbe:
                httpGet: {path: /health, port: http}
                periodSeconds: 5
                failureThreshold: 360
              livenessProbe:
                httpGet: {path: /health, port: http}
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 6
              readinessProbe:
                httpGet: {path: /ready, port: http}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 2
              lifecycle:
                preStop: # requests still arrive while the Service forgets the pod
                  exec: {command: [sleep, "5"]}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {memory: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: shoal-replicated-api
spec:
  selector: {app: shoal-front-end}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
