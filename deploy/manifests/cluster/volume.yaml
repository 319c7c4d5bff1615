apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rollyard-verl
  labels: {app.kubernetes.io/name: rollyard-verl}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
