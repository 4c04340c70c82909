# This runs four workers as an Indexed Job. Create the job's key, and then start the job:
#   kubectl create secret generic covey --from-literal=key=$(openssl rand -hex 16)
#   kubectl apply -f claim.yaml -f indexed-job.yaml
apiVersion: v1
kind: Service
metadata:
  name: workers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 44  # A fault restarts all four containers, and each restart counts. This survives ten faults.
  template:
    spec:
      subdomain: workers
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 120  # save_on_sigterm() needs time to finish its step and save.
      volumes:
        - name: work
          persistentVolumeClaim: { claimName: train }
      containers:
        - name: worker
          image: your-image-with-covey
          command: [python, /app/train.py]
          workingDir: /work
          volumeMounts:
            - { name: work, mountPath: /work }
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - { name: WORLD_SIZE, value: "4" }
            - { name: MASTER_ADDR, value: train-0.workers }
            - { name: MASTER_PORT, value: "29500" }
            - name: COVEY_KEY
              valueFrom:
                secretKeyRef: { name: covey, key: key }
