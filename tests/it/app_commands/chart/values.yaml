greeting: hello
host: db
token: ""
removable: default
