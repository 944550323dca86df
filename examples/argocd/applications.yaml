# The operator, and a folder of TraceDatasets. Put in your own repository, image and bucket.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: tracemill
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/my-org/tracemill.git
    targetRevision: main
    path: charts/tracemill
    helm:
      valuesObject:
        image: {repository: registry.example.com/tracemill}
        watch: {namespaces: [research]}
        defaults:
          storage: {uri: gs://my-bucket/runs}
          pod: {serviceAccountName: tracemill-jobs}
  destination: {server: https://kubernetes.default.svc, namespace: tracemill}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: datasets
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/my-org/datasets.git
    targetRevision: main
    path: recipes
  destination: {server: https://kubernetes.default.svc, namespace: research}
  syncPolicy:
    automated: {prune: true, selfHeal: true} # pruning a TraceDataset stops its Jobs, and keeps its data
    retry: {limit: 5} # the CRD may not be there yet
