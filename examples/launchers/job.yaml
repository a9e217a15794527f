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
  # A fault or an eviction ends all four pods, and ten of those are allowed. Counted for the whole
  # Job, each would lengthen the pause before the restart four times over.
  backoffLimitPerIndex: 10
  # No pod can go on without the others.
  maxFailedIndexes: 0
  # A pod that is still saving holds the run's folder, so its successor must wait.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Bad input will not get better.
      - action: FailJob
        onExitCodes: { operator: In, values: [2] }
  template:
    spec:
      subdomain: motley
      restartPolicy: Never
      # After SIGTERM the job ends its step and saves it. Allow for both.
      terminationGracePeriodSeconds: 300
      # As process 1, motley would be deaf to a SIGTERM that comes before it has anything to save.
      shareProcessNamespace: true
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
            # So that a restart downloads nothing again.
            - name: HF_HOME
              value: /work/huggingface
            # Without `graphics`, NVIDIA's runtime leaves its Vulkan driver out.
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: compute,graphics,utility
          resources:
            # No limit on the CPU, since a throttled pod holds up all the others.
            requests:
              cpu: "4"
            limits:
              # Offloading plans within this.
              memory: 32Gi
              nvidia.com/gpu: 1
          volumeMounts:
            - name: work
              mountPath: /work
      volumes:
        - name: work
          persistentVolumeClaim:
            # It must allow several nodes at once, since every pod reads job.toml.
            claimName: motley-work
