registry: registry.example
tag: "1.0"
replicas: 1
currency: USD
