replicas: 1
language: en
