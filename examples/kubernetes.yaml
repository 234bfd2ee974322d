# A Job fills a volume once, and any number of servers then start on it read-only.
#   docker build -f examples/Dockerfile -t vllm-rocm-moe .
#   kubectl apply -f examples/kubernetes.yaml -l step=warm
#   kubectl wait --for=condition=complete --timeout=2h job/rocm-moe-warm
#   kubectl apply -f examples/kubernetes.yaml -l step=serve
# Both must have the same image, GPU model, variables and flags. Run the Job again if one changes.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: rocm-moe-caches, labels: {step: warm}}
    spec:
      accessModes: [ReadWriteMany]
      resources: {requests: {storage: 5Gi}}

  - apiVersion: batch/v1
    kind: Job
    metadata: {name: rocm-moe-warm, labels: {step: warm}}
    spec:
      backoffLimit: 1
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: warm
              image: &image vllm-rocm-moe
              # With --dummy, it downloads only the model's config.json.
              command: [rocm-moe, warm, --dummy, --, vllm, serve]
              args: &flags [deepseek-ai/DeepSeek-V3, --tensor-parallel-size, "8"]
              env: &variables
                - {name: VLLM_ROCM_USE_AITER, value: "1"}
                - {name: ROCM_MOE_CACHE, value: /caches/races}
                - {name: TRITON_CACHE_DIR, value: /caches/triton}
              resources: &gpus {limits: {amd.com/gpu: 8}}
              volumeMounts:
                - {name: caches, mountPath: /caches}
                - &shm {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: caches, persistentVolumeClaim: {claimName: rocm-moe-caches}}
            - &memory {name: shm, emptyDir: {medium: Memory}}

  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: deepseek, labels: {step: serve}}
    spec:
      selector: {matchLabels: {app: deepseek}}
      template:
        metadata: {labels: {app: deepseek}}
        spec:
          # The engine compiles kernels of its own as it serves, so Triton needs a writable copy.
          initContainers:
            - name: copy-triton-cache
              image: *image
              command: [cp, -a, /warm/triton/., /caches/triton]
              volumeMounts:
                - {name: caches, mountPath: /warm, readOnly: true}
                - &triton {name: triton, mountPath: /caches/triton}
          containers:
            - name: vllm
              image: *image
              command: [vllm, serve]
              args: *flags
              env: *variables
              resources: *gpus
              ports: [{containerPort: 8000}]
              readinessProbe: {httpGet: {path: /health, port: 8000}}
              volumeMounts:
                - {name: caches, mountPath: /caches/races, subPath: races, readOnly: true}
                - *triton
                - *shm
          volumes:
            - {name: caches, persistentVolumeClaim: {claimName: rocm-moe-caches, readOnly: true}}
            - {name: triton, emptyDir: {}}
            - *memory
