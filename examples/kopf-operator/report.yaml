apiVersion: example.midplan.dev/v1
kind: Report
metadata: {name: demo}
spec: {seconds: 8}
