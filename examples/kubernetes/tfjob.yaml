# A chief and three workers under Kubeflow, which sets TF_CONFIG. It needs the same secret as indexed-job.yaml.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: train
spec:
  tfReplicaSpecs:
    Chief:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        spec:
          containers:
            - name: tensorflow  # Kubeflow demands this name, whatever the framework.
              image: your-image-with-covey
              command: [python, train.py]
              env:
                - name: COVEY_KEY
                  valueFrom:
                    secretKeyRef: { name: covey, key: key }
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template: *pod
