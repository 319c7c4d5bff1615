# A picker in each worker pod, of which a run uses the one beside rollyard's scheduler. Ray may put that on any worker,
# and the picker would not notice a write to its endpoints file from another machine.
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/-
  value:
    name: picker
    image: ghcr.io/llm-d/llm-d-router-endpoint-picker-dev:95625abeed826accc4dfa7903ef34a4d369830d8
    args:
      - --config-file=/etc/picker/picker.yaml
      - --pool-name=rollyard-verl
      - --grpc-port=9002
      - --grpc-health-port=9003
      - --secure-serving=false
      - --tracing=false
      - --allow-experimental-plugins  # the burst producer is one
    readinessProbe:
      tcpSocket: {port: 9003}
    resources:
      requests: {cpu: "2", memory: 2Gi}
    volumeMounts:
      - {name: picker, mountPath: /etc/picker, readOnly: true}
      - {name: endpoints, mountPath: /endpoints, readOnly: true}
# The picker exits if the file is missing at its start.
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/initContainers
  value:
    - name: no-endpoints
      image: rollyard-verl
      command: [sh, -c, "echo 'endpoints: []' > /endpoints/endpoints.yaml"]
      volumeMounts:
        - {name: endpoints, mountPath: /endpoints}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
  value: {name: endpoints, mountPath: /endpoints}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/volumes/-
  value: {name: endpoints, emptyDir: {}}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/volumes/-
  value: {name: picker, configMap: {name: rollyard-verl-picker}}
