# A Kubernetes Indexed Job of four pods with one GPU each. First make its secret:
#
#     kubectl create secret generic motley --from-literal=secret="$(openssl rand -hex 32)"
#
# The image needs `motley` and the Vulkan loader. Only pod 0 reads the data and writes the run.
apiVersion: v1
kind: Service
metadata:
  name: motley
spec:
  # Headless, so that each pod has a name.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: motley
  ports:
    - name: motley
      port: 7433
      protocol: UDP
---
apiVersion: batch/v1
kind: Job
metadata:
  name: motley
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # A fault ends all four pods, so this allows five of them.
  backoffLimit: 20
  podFailurePolicy:
    rules:
      # Bad input will not get better.
      - action: FailJob
        onExitCodes: { operator: In, values: [2] }
  template:
    spec:
      subdomain: motley
      restartPolicy: Never
      # SIGTERM saves a checkpoint.
      terminationGracePeriodSeconds: 120
      containers:
        - name: motley
          image: example.com/your/motley:latest
          command: [motley, train, /work/job.toml, --out, /work/run, --resume]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "4"
            - name: MASTER_ADDR
              value: motley-0.motley
            - name: MOTLEY_SECRET
              valueFrom:
                secretKeyRef: { name: motley, key: secret }
            # Without `graphics`, NVIDIA's runtime leaves its Vulkan driver out.
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: compute,graphics,utility
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - name: work
              mountPath: /work
      volumes:
        - name: work
          persistentVolumeClaim:
            # It must allow several nodes at once, since every pod reads job.toml.
            claimName: motley-work
