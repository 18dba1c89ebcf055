# Needs KubeRay 1.6. Push the image that deploy/Dockerfile builds, name it below, and then:
#   kubectl create secret generic kvbaton --from-file=api-key=FILE
#   kubectl apply -f deploy/kuberay.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kvbaton
spec:
  entrypoint: >-
    kvbaton serve Qwen/Qwen3-8B --ctx 2 --gen 4 --ray auto --host 0.0.0.0 --device cuda
    --ray-cpus-per-worker 4 --start-timeout-s 1800
  backoffLimit: 3
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      # The head's CPUs are reserved for the router, so Ray schedules no workers here.
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata:
          labels: {app: kvbaton-router}
        spec:
          containers:
            - name: head
              image: registry.example.com/kvbaton:latest
              env:
                - name: KVBATON_API_KEY
                  valueFrom:
                    secretKeyRef: {name: kvbaton, key: api-key}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 6
        minReplicas: 6
        maxReplicas: 6
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: registry.example.com/kvbaton:latest
                resources:
                  limits: {cpu: "4", memory: 48Gi, nvidia.com/gpu: "1"}
---
# Only the public ports. The control port stays inside the cluster.
apiVersion: v1
kind: Service
metadata:
  name: kvbaton
spec:
  selector: {app: kvbaton-router}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
