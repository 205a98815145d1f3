apiVersion: scaffold.zoo.midplan.dev/v1
kind: Backup
metadata: {name: nightly}
spec: {seconds: 6}
