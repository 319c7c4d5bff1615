apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../job-native]
patches:
  - target: {kind: RayJob}
    patch: |
      - op: replace
        path: /spec/entrypoint
        value: >-
          bash /opt/rollyard/run/grpo.sh
          +actor_rollout_ref.rollout.agent.agent_loop_manager_class=rollyard.integrations.verl.AgentLoopManager
