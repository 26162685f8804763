apiVersion: v2
name: kvrelay
description: Serves a language model with prefill and decode on separate pods
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
