"""The fleet runs turns on a pool of replicas: it watches their health, retries requests and updates their weights."""
