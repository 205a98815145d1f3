scope: {clusterWide: true}
networkPolicies: {enabled: false}
