apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../job-native]
patches:
  # Without fallback=error, a broken picker would be measured as rollyard's own scheduler.
  - target: {kind: RayJob}
    patch: |
      - op: replace
        path: /spec/entrypoint
        value: >-
          bash /opt/rollyard/run/grpo.sh
          +actor_rollout_ref.rollout.agent.agent_loop_manager_class=rollyard.integrations.verl.AgentLoopManager
          '+actor_rollout_ref.rollout.custom.rollyard.scheduler="llmd-picker://127.0.0.1:9002?endpoints=/endpoints/endpoints.yaml&fallback=error"'
