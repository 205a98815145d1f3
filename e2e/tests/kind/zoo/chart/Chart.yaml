apiVersion: v2
name: zoo
version: 1.0.0
