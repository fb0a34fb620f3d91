# Trains on several Kubernetes nodes, one pod each, and continues after a pod is evicted or lost. It needs Kubernetes
# 1.31 or later, and a ReadWriteMany volume claim. Edit the lines marked "yours", then:
#
#   kubectl apply -f launch/kubernetes.yaml
#
# A second job in the same namespace needs another name: replace ftkit-train throughout.

# It gives each pod the DNS name ftkit-train-INDEX.ftkit-train, which a replacement keeps.
apiVersion: v1
kind: Service
metadata:
  name: ftkit-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: ftkit-train
---
# Whoever reaches the ranks' ports can run code in them, so only the job's own pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ftkit-train
spec:
  podSelector:
    matchLabels:
      app: ftkit-train
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: ftkit-train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ftkit-train
spec:
  completionMode: Indexed
  completions: 2  # yours: the number of nodes, here, in parallelism and in NNODES
  parallelism: 2
  # The launcher restarts the ranks inside the pods. This counts the pods that fail all the same.
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # A pod that was evicted, pre-empted or lost with its node is replaced, however often.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      # Status 2 is a mistake in the keys or the data, which a new pod would meet again.
      - action: FailJob
        onExitCodes:
          containerName: ftkit
          operator: In
          values: [2]
      # Status 143 is a run that was stopped by SIGTERM, on this node or another.
      - action: Ignore
        onExitCodes:
          containerName: ftkit
          operator: In
          values: [143]
  # A replacement starts only once its predecessor has saved and left.
  podReplacementPolicy: Failed
  template:
    metadata:
      labels:
        app: ftkit-train
    spec:
      subdomain: ftkit-train
      restartPolicy: Never
      terminationGracePeriodSeconds: 150  # longer than STOP_SECONDS
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000  # yours: a user who may write to the volume
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: ftkit
          image: registry.example.com/ftkit:0.1.0  # yours: built from the Dockerfile
          args:  # yours: the run's keys
            - launch
            - model=qwen3_8b
            - dataset.path=/work/chats.jsonl
            - output_dir=/work/runs/chats
          env:
            - name: NNODES
              value: "2"
            - name: NODE_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: NODE_ADDRESS
              value: ftkit-train-$(NODE_INDEX).ftkit-train
            - name: HEAD_NODE
              value: ftkit-train-0.ftkit-train
            - name: STOP_SECONDS
              value: "120"
            - name: JOIN_SECONDS  # a new node may have to boot and pull the image
              value: "1800"
            - name: HF_TOKEN  # for a gated model: kubectl create secret generic huggingface --from-literal=token=...
              valueFrom:
                secretKeyRef:
                  name: huggingface
                  key: token
                  optional: true
          resources:  # yours: of one node
            requests:
              cpu: "32"
              memory: 256Gi
            limits:
              memory: 256Gi
              nvidia.com/gpu: 8
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: work
              mountPath: /work
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: work
          persistentVolumeClaim:
            claimName: ftkit-work  # yours: it holds the data, the runs and the caches
        # NCCL exchanges data through /dev/shm, of which a container gets only 64 MiB.
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: 16Gi
