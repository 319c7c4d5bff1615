apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rollyard-verl
  labels: {app.kubernetes.io/name: rollyard-verl}
spec:
  headGroupSpec:
    # This keeps verl's actors, and so rollyard's scheduler, on the workers.
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: ray
            image: rollyard-verl
            env: &env
              - {name: HF_HOME, value: /shared/huggingface}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: huggingface, key: token, optional: true}
            resources:
              requests: {cpu: "4", memory: 32Gi}
              limits: {memory: 32Gi}
            volumeMounts: &mounts
              - {name: shared, mountPath: /shared}
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - name: shared
            persistentVolumeClaim: {claimName: rollyard-verl}
          - name: shm
            emptyDir: {medium: Memory}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {}
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: rollyard-verl
              env: *env
              resources:
                requests: {cpu: "64", memory: 512Gi}
                limits: {memory: 512Gi, nvidia.com/gpu: 8}
              volumeMounts: *mounts
          volumes: *volumes
