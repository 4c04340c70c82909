# This is the working folder of both examples. train.py saves its checkpoints there, and resumes from them.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: train
spec:
  accessModes: [ReadWriteMany]  # Every pod mounts it, so its storage class must be a shared one, such as NFS.
  resources:
    requests: { storage: 20Gi }
