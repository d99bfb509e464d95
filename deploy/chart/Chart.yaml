apiVersion: v2
name: pennant
description: A Pennant hub, with an API server of its own or one that you bring
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
