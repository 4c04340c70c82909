# This runs a chief and three workers under Kubeflow, which sets TF_CONFIG.
# It needs claim.yaml, and the secret that indexed-job.yaml describes.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: train
spec:
  runPolicy:
    backoffLimit: 44  # A fault restarts all four containers, and each restart counts. This survives ten faults.
  tfReplicaSpecs:
    Chief:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        spec:
          terminationGracePeriodSeconds: 120
          volumes:
            - name: work
              persistentVolumeClaim: { claimName: train }
          containers:
            - name: tensorflow  # Kubeflow demands this name, whatever the framework.
              image: your-image-with-covey
              command: [python, /app/train.py]
              workingDir: /work
              volumeMounts:
                - { name: work, mountPath: /work }
              env:
                - name: COVEY_KEY
                  valueFrom:
                    secretKeyRef: { name: covey, key: key }
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template: *pod
