apiVersion: v2
name: tracemill
description: An operator that distils teacher models into training datasets.
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars and backoffLimitPerIndex are on by default from 1.29, and admission policies from 1.30.
kubeVersion: ">=1.30.0-0"
keywords: [distillation, synthetic-data, vllm, tpu]
