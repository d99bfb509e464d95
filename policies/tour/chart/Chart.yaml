apiVersion: v2
name: search
version: 3.2.0
appVersion: "8.1"
