image: {name: dask-kubernetes, tag: 2026.3.0}
