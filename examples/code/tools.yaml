tools:
  - code: python
    seconds: 5
