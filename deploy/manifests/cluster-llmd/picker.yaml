# The values are those of the burst profile in llm-d-incubation/llm-d-rl, so that a benchmark meets llm-d as its makers run it.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - {name: replicas, type: file-discovery, parameters: {path: /endpoints/endpoints.yaml, watchFile: true}}
  - {name: metrics, type: metrics-data-source}
  - {name: gauges, type: core-metrics-extractor}
  - {name: token-ids, type: vllmhttp-parser}
  - name: groups
    type: burst-prefix-cache-producer
    parameters:
      {windowDurationMs: 1000, maxBatchSize: 10000, maxPerReplica: -1, blockSizeTokens: 64, minColocateBlocks: 1, balanceBy: tokens}
  - {name: by-group, type: prefix-cache-scorer, parameters: {prefixMatchInfoProducerName: groups}}
  - {name: by-load, type: load-aware-scorer}
  - {name: best, type: max-score-picker}
dataLayer:
  discovery: {pluginRef: replicas}
  sources:
    - {pluginRef: metrics, extractors: [{pluginRef: gauges}]}
requestHandler:
  parsers: [{pluginRef: token-ids}]
schedulingProfiles:
  - name: default
    plugins: [{pluginRef: by-group, weight: 2}, {pluginRef: by-load, weight: 1}, {pluginRef: best}]
