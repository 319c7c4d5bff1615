tools:
  - search: corpus.jsonl
    topk: 1
