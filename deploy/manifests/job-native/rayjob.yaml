apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollyard-verl
  labels: {app.kubernetes.io/name: rollyard-verl}
spec:
  clusterSelector: {ray.io/cluster: rollyard-verl}
  # In the default mode a second shell reads the entrypoint, and Hydra's quotes have to survive both.
  submissionMode: HTTPMode
  entrypoint: bash /opt/rollyard/run/grpo.sh
